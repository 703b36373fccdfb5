"""Spreads calls to one piece of the user's code over worker processes.

Async code runs many calls side by side in one process. Other code runs one call at a time in each process, and the
pool adds processes while calls wait, as far as the machine's cores and memory allow. So quick code keeps one process.
"""

import asyncio
import os
import time
import weakref
from dataclasses import dataclass
from typing import Any

import psutil

from lora_bridge.workers.background import in_background
from lora_bridge.workers.process import Processes, SharedWorkerError, Worker, WorkerError

_IMPORT_SECONDS = 300.0
# A process that runs calls side by side times each one itself. It gets this much longer to say so.
_GRACE_SECONDS = 2.0


@dataclass(eq=False)
class _Slot:
    """A worker, and the calls that have been given to it."""

    worker: Worker
    num_calls: int = 0
    is_shared: bool = False
    has_timed_out: bool = False


@dataclass
class _Costs:
    """What the pool has measured, from which it decides whether another process would help."""

    start_seconds: float = 0.0
    num_calls: int = 0
    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0
    # Spent on calls that hung or died. Their process reported nothing, so they count in none of the other figures.
    lost_seconds: float = 0.0
    uses_gpu: bool = False


class WorkerPool:
    """Runs at most `concurrency` calls at a time of the handler that `handler(spec)` makes in a worker.

    Making a pool imports the user's code, and raises WorkerError if that fails. `description` is the handler's.
    """

    def __init__(self, handler: type, spec: str, concurrency: int) -> None:
        self._load = {"handler": f"{handler.__module__}:{handler.__name__}", "spec": spec, "concurrency": concurrency}
        self._concurrency = concurrency
        self._processes = Processes()
        self.close = weakref.finalize(self, self._processes.close)
        self._slots: list[_Slot] = []
        self._costs = _Costs()
        self._admission = asyncio.Semaphore(concurrency)
        self._changed = asyncio.Condition()
        self._starting: set[asyncio.Task[None]] = set()
        self._start_error: WorkerError | None = None
        self._num_open_calls = 0
        try:
            loaded = in_background(self._start_worker()).result()
        except BaseException:
            self.close()
            raise
        self.description = loaded["description"]
        self._is_concurrent = loaded["is_concurrent"]

    async def call(self, request: Any, seconds: float) -> Any:
        """Returns the handler's result, or raises WorkerError. Await it on the background loop."""
        self._num_open_calls += 1
        try:
            async with self._admission:
                try:
                    return await self._attempt(request, seconds, may_share=self._is_concurrent)
                except SharedWorkerError:  # Each call is repeated on its own, so that only the one at fault fails.
                    return await self._attempt(request, seconds, may_share=False)
        finally:
            self._num_open_calls -= 1

    async def end_stuck_threads(self) -> None:
        """Ends the idle processes in which a call has timed out, since a thread of that call may still be running."""
        for slot in self._slots:
            if slot.has_timed_out and not slot.num_calls:
                slot.worker.kill()

    async def _attempt(self, request: Any, seconds: float, *, may_share: bool) -> Any:
        slot = await self._take_slot(may_share)
        start = time.monotonic()
        try:
            reply = await slot.worker.call(request, seconds, _GRACE_SECONDS if self._is_concurrent else 0.0)
            self._costs.num_calls += 1
            self._costs.wall_seconds += time.monotonic() - start
            self._costs.cpu_seconds += reply["cpu_seconds"]
            self._costs.uses_gpu |= reply["uses_gpu"]
            slot.has_timed_out |= reply.get("timed_out", False)
        except WorkerError:
            self._costs.lost_seconds += time.monotonic() - start
            raise
        finally:
            slot.num_calls -= 1
            async with self._changed:
                self._changed.notify_all()
        return _result_of(reply)

    async def _take_slot(self, may_share: bool) -> _Slot:
        async with self._changed:
            while True:
                self._slots = [slot for slot in self._slots if slot.worker.is_alive]
                for slot in self._slots:
                    if not slot.num_calls or (may_share and slot.is_shared):
                        slot.num_calls += 1
                        slot.is_shared = may_share
                        return slot
                if self._start_error is not None and not self._slots:
                    error, self._start_error = self._start_error, None
                    raise error
                if self._should_grow():
                    self._starting.add(asyncio.create_task(self._grow()))
                await self._changed.wait()

    def _should_grow(self) -> bool:
        size = len(self._slots) + len(self._starting)
        costs = self._costs
        if not size:
            return True
        # A second copy of a reward model might not fit on the GPU, and only a call that has returned tells of one.
        if not (self._slots and costs.num_calls) or costs.uses_gpu or self._start_error is not None:
            return False
        cores = _cores_of_this_rank()
        if size >= min(self._concurrency, self._num_open_calls) or len(self._starting) >= cores:
            return False
        seconds_of_work = (costs.wall_seconds + costs.lost_seconds) / costs.num_calls * self._num_open_calls / size
        # Calls that mostly wait can have more processes than there are cores.
        has_cores = size < cores or 2 * size * costs.cpu_seconds < cores * costs.wall_seconds
        return seconds_of_work > 2 * costs.start_seconds and has_cores and _has_memory_for_more(self._slots[0].worker)

    async def _grow(self) -> None:
        try:
            await self._start_worker()
        except WorkerError as error:
            self._start_error = error
        async with self._changed:
            self._starting.discard(asyncio.current_task())  # type: ignore[arg-type]
            self._changed.notify_all()

    async def _start_worker(self) -> Any:
        start = time.monotonic()
        try:
            worker = Worker(self._processes)
        except OSError as error:
            raise WorkerError(f"its process could not be started: {error}") from None
        await worker.connect()
        reply = await worker.call(self._load, _IMPORT_SECONDS)
        if "error" in reply:
            worker.kill()
        loaded = _result_of(reply)
        self._costs.start_seconds = time.monotonic() - start
        self._costs.uses_gpu |= reply["uses_gpu"]
        self._slots.append(_Slot(worker))
        return loaded


def _result_of(reply: dict[str, Any]) -> Any:
    if "error" in reply:
        raise WorkerError(reply["error"])
    return reply["result"]


def _cores_of_this_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


def _has_memory_for_more(worker: Worker) -> bool:
    """Tells whether a quarter of the machine's memory would still be free after a few more such processes."""
    try:
        size = psutil.Process(worker.process.pid).memory_info().rss
    except psutil.Error:
        return False
    memory = psutil.virtual_memory()
    return memory.available - size * _cores_of_this_rank() > memory.total / 4
