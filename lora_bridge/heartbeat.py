"""Lets ranks wait for each other for any length of time, and still notice one that is gone.

A collective has a timeout, and NCCL kills the process when that passes. So slow work, such as a rollout or a download,
ends with a wait on this instead. A thread of each rank reports over gloo whether the rank is still busy, and only a
rank that stops reporting meets the timeout.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist

_LONGEST_INTERVAL = timedelta(seconds=1)


class _State(IntEnum):
    """What a rank reports. The ranks act on the largest."""

    DONE = 0
    BUSY = 1
    FAILED = 2


class Heartbeat:
    """A gloo group of all ranks, on which they report. `timeout` is how long one may be silent."""

    def __init__(self, timeout: timedelta) -> None:
        self.timeout = timeout
        self.default_group = dist.group.WORLD
        self._group: Any = dist.new_group(backend="gloo", timeout=timeout)
        self._interval = min(timeout / 4, _LONGEST_INTERVAL).total_seconds()
        self._in_use = threading.Lock()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Ends the block once every rank has ended it, or one has raised in it. Inside another, it does nothing."""
        if not self._in_use.acquire(blocking=False):
            yield
            return
        ended: Future[_State] = Future()
        outcome: Future[None] = Future()
        threading.Thread(target=self._beat, args=(ended, outcome), name="heartbeat", daemon=True).start()
        try:
            yield
        except BaseException:
            ended.set_result(_State.FAILED)
            outcome.exception()  # This only waits for the last report. The block's own error is the one to show.
            raise
        else:
            ended.set_result(_State.DONE)
            outcome.result()
        finally:
            self._in_use.release()

    def _beat(self, ended: Future[_State], outcome: Future[None]) -> None:
        try:
            while self._report(ended) == _State.BUSY:
                pass
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    def _report(self, ended: Future[_State]) -> int:
        """Sends this rank's state once its block ends or an interval passes, and returns the largest of all ranks'."""
        try:
            state = ended.result(self._interval)
        except TimeoutError:
            state = _State.BUSY
        message = torch.tensor([int(state)], device="cpu")
        dist.all_reduce(message, dist.ReduceOp.MAX, group=self._group)
        return int(message)


_heartbeat: Heartbeat | None = None


def start_heartbeat(timeout: timedelta) -> None:
    """Gives the default process group a heartbeat, unless it has one with this timeout. Every rank must call it."""
    global _heartbeat
    running = current_heartbeat()
    if running is None or running.timeout != timeout:
        _heartbeat = Heartbeat(timeout)


def stop_heartbeat() -> None:
    global _heartbeat
    _heartbeat = None


def current_heartbeat() -> Heartbeat | None:
    """Returns the default process group's heartbeat. There is none inside another program's trainer."""
    return _heartbeat if _heartbeat is not None and _heartbeat.default_group is dist.group.WORLD else None
