"""How the ranks of a training run agree on files, on stopping and on failures, apart from the engine's collectives."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

from lora_bridge.distributed import ALONE, DEFAULT_TIMEOUT, World, launch_size, local_launch_size
from lora_bridge.errors import UserError

_Result = TypeVar("_Result")
_FAILURE_TIMEOUT = timedelta(seconds=30)


class Coordinator:
    """Lets the ranks of a training run agree on what the first one read or wrote, and on when to stop.

    It uses gloo groups of its own, so that its messages are never taken for one of the engine's collectives.
    `world` is either every rank of the default process group or one rank alone.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self._control = self._gloo_world(
            world.heartbeat.timeout if world.heartbeat else timedelta(seconds=DEFAULT_TIMEOUT)
        )
        # A second group, since with monitored_barrier only the first rank would heed a shorter timeout.
        self._failure = self._gloo_world(_FAILURE_TIMEOUT)

    def close(self) -> None:
        import torch.distributed as dist

        for world in (self._failure, self._control):
            if world.group is not None:
                dist.destroy_process_group(world.group)
        self._control = self._failure = ALONE

    def on_first(self, work: Callable[[], _Result]) -> _Result:
        return self._control.on_first(work)

    def on_each(self, work: Callable[[], _Result]) -> _Result:
        return self._control.on_each(work)

    def require_same(self, name: str, fingerprint: Callable[[], object]) -> None:
        """Refuses a run whose machines have different copies of an input, which each reads from its own disk."""
        if self.world.size == 1 or local_launch_size() == launch_size():
            return
        fingerprints = self._control.gather(self.on_each(fingerprint))
        if others := [rank for rank, theirs in enumerate(fingerprints) if theirs != fingerprints[0]]:
            raise UserError(f"Rank {others[0]} has other {name} than rank 0. Give every machine the same files.")

    def largest(self, number: int) -> int:
        """Returns the largest `number` that any rank passed."""
        return max(self._control.gather(number))

    def all_failed(self) -> bool:
        """After an error, returns whether every rank met it.

        If not, the others are waiting in some collective, and this rank must not begin another.
        """
        import torch

        if self.world.size > 1 and not _device_finishes(_FAILURE_TIMEOUT):
            return False
        try:
            self._failure.sum_(torch.zeros(1, device="cpu"))
        except RuntimeError:
            return False
        return True

    def _gloo_world(self, timeout: timedelta) -> World:
        if self.world.size == 1:
            return ALONE
        import torch.distributed as dist

        group: Any = dist.new_group(backend="gloo", timeout=timeout)
        return replace(self.world, group=group)


def _device_finishes(timeout: timedelta) -> bool:
    """Returns whether the work queued on this rank's GPU ends in time. A collective that a peer skipped never does."""
    import torch

    if not torch.accelerator.is_available():
        return True
    end_of_queue = torch.accelerator.current_stream().record_event()
    deadline = time.monotonic() + timeout.total_seconds()
    while not end_of_queue.query():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
