"""Runs work that waits for a server in threads, so that the ranks stay in touch and a signal can end the wait."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

from lora_bridge.distributed import World
from lora_bridge.errors import Interrupted
from lora_bridge.rollouts.cancellation import Cancellation

_Result = TypeVar("_Result")
_SECONDS_BETWEEN_CHECKS = 1.0


def wait_on_first_rank(
    world: World, stop_signal: Callable[[], int], action: Callable[[Cancellation], _Result]
) -> _Result:
    """Runs `action` on rank 0, and returns its result or raises its UserError on every rank.

    The ranks exchange a message every second meanwhile, so no collective reaches its timeout. If `stop_signal` returns
    a signal's number on any of them, all raise Interrupted. Whatever ends the wait cancels the action's requests.
    """
    cancellation = Cancellation()
    job: Future[_Result] = Future()
    if world.is_first:
        threading.Thread(target=_run, args=(job, lambda: action(cancellation)), daemon=True).start()
    try:
        while True:
            if world.is_first:
                wait([job], _SECONDS_BETWEEN_CHECKS)
            signals, finished = zip(*world.gather((stop_signal(), job.done())), strict=True)
            if finished[0]:
                return world.on_first(job.result)
            if any(signals):
                raise Interrupted(max(signals))
    finally:
        cancellation.cancel()


def as_finished(lanes: Sequence[Sequence[Callable[[], _Result]]], concurrency: int) -> Iterator[_Result]:
    """Runs up to `concurrency` calls of each lane at once, and yields the results as they come.

    The first error is raised at once. Unlike an executor's, these threads hold up neither it nor the process's exit.
    """
    finished: queue.SimpleQueue[Future[_Result]] = queue.SimpleQueue()
    has_failed = threading.Event()

    def work(calls: Iterator[Callable[[], _Result]]) -> None:
        for call in calls:
            if has_failed.is_set():
                return
            job: Future[_Result] = Future()
            _run(job, call)
            if job.exception() is not None:
                has_failed.set()
            finished.put(job)

    for lane in lanes:
        calls = iter(lane)
        for _ in range(min(concurrency, len(lane))):
            threading.Thread(target=work, args=(calls,), daemon=True).start()
    for _ in range(sum(map(len, lanes))):
        yield finished.get().result()


def _run(job: Future[_Result], call: Callable[[], _Result]) -> None:
    try:
        job.set_result(call())
    except BaseException as error:
        job.set_exception(error)
