"""Runs work that waits for a server in threads, so that the ranks stay in touch and a signal can end the wait."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

from lora_bridge.distributed import World
from lora_bridge.errors import Interrupted
from lora_bridge.rollouts.cancellation import Cancellation

_Result = TypeVar("_Result")
_SECONDS_BETWEEN_CHECKS = 1.0


class FirstRankJob(Generic[_Result]):
    """Runs `action` on a thread of rank 0, which must use no collective. Every rank makes the job, and waits for it."""

    def __init__(self, world: World, stop_signal: Callable[[], int], action: Callable[[Cancellation], _Result]) -> None:
        self._world = world
        self._stop_signal = stop_signal
        self._cancellation = Cancellation()
        self._job: Future[_Result] = Future()
        if world.is_first:
            threading.Thread(target=_run, args=(self._job, lambda: action(self._cancellation)), daemon=True).start()

    def wait(self) -> None:
        """Waits for the action to end. Whatever ends the wait cancels the action's requests.

        The ranks exchange a message every second meanwhile, so no collective reaches its timeout. If `stop_signal`
        returns a signal's number on any of them, all raise Interrupted.
        """
        try:
            while True:
                if self._world.is_first:
                    wait([self._job], _SECONDS_BETWEEN_CHECKS)
                signals, finished = zip(*self._world.gather((self._stop_signal(), self._job.done())), strict=True)
                if finished[0]:
                    return
                if any(signals):
                    raise Interrupted(max(signals))
        finally:
            self.cancel()

    def result(self) -> _Result:
        """Waits, and then returns the action's result or raises its UserError on every rank."""
        self.wait()
        return self._world.on_first(self._job.result)

    def cancel(self) -> None:
        self._cancellation.cancel()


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
