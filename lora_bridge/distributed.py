"""The ranks of a run: which one this process is, and how ranks share values and work.

torch is imported only by the calls that communicate, so the checks at start-up can ask for the rank without it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from lora_bridge.errors import UserError

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# A rank that dies closes its sockets, which ends the wait at once. This bounds only a slow disk.
_DISK_TIMEOUT = timedelta(hours=2)
_FAILURE_TIMEOUT = timedelta(seconds=30)


def launch_rank() -> int:
    """Returns the rank that the launcher gave this process. It is known before any process group exists."""
    return int(os.environ.get("RANK", "0"))


def launch_size() -> int:
    """Returns the number of processes that the launcher started, on all machines."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def local_launch_size() -> int:
    """Returns the number of processes that the launcher started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@dataclass(frozen=True)
class World:
    """A set of ranks that work together. All of them must make the same calls, in the same order.

    `group` is None for torch's default process group. A world of one rank never communicates.
    """

    rank: int
    size: int
    group: ProcessGroup | None = None

    @classmethod
    def current(cls) -> World:
        """Returns the ranks of the default process group, or this process alone if there is no group."""
        import torch.distributed as dist

        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else ALONE

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def on_first(self, work: Callable[[], _Result]) -> _Result:
        """Runs `work` on the first rank. Every rank gets its result, which must hold no tensors, or its UserError."""
        if self.size == 1:
            return work()
        import torch.distributed as dist

        outcome: list[Any] = [None]
        if self.is_first:
            try:
                outcome = [work()]
            except UserError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, src=self._first_global_rank(), group=self.group)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]

    def gather(self, value: _Item) -> list[_Item]:
        """Returns every rank's `value`, which must hold no tensors, in rank order."""
        if self.size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def map(self, work: Callable[[Sequence[_Item]], Sequence[_Result]], items: Sequence[_Item]) -> list[_Result]:
        """Gives each rank's `work` a share of `items`. Every rank gets all the results, in the order of `items`."""
        shares = self.gather(work(items[self.rank :: self.size]))
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

    def sum_(self, tensor: torch.Tensor) -> None:
        """Replaces `tensor` by its sum over the ranks."""
        if self.size > 1:
            import torch.distributed as dist

            message = tensor.to(collective_device(self.group))
            dist.all_reduce(message, group=self.group)
            tensor.copy_(message)

    def broadcast_(self, tensor: torch.Tensor) -> None:
        """Replaces `tensor` by the first rank's."""
        if self.size > 1:
            import torch.distributed as dist

            message = tensor.to(collective_device(self.group))
            dist.broadcast(message, self._first_global_rank(), group=self.group)
            tensor.copy_(message)

    def _first_global_rank(self) -> int:
        import torch.distributed as dist

        return 0 if self.group is None else dist.get_global_rank(self.group, 0)


ALONE = World(rank=0, size=1)


class Coordinator:
    """Lets the ranks of a training run agree on what the first one read or wrote, and on when to stop.

    It uses gloo groups of its own, so that its messages are never taken for one of the engine's collectives.
    `world` is either every rank of the default process group or one rank alone.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self._control = self._gloo_world(_DISK_TIMEOUT)
        # A second group, since with monitored_barrier only the first rank would heed a shorter timeout.
        self._failure = self._gloo_world(_FAILURE_TIMEOUT)

    def close(self) -> None:
        import torch.distributed as dist

        for world in (self._failure, self._control):
            if world.group is not None:
                dist.destroy_process_group(world.group)
        self._control = self._failure = ALONE

    def on_first(self, work: Callable[[], _Result]) -> _Result:
        """Does what `World.on_first` does, and waits as long as a slow disk may need."""
        return self._control.on_first(work)

    def largest(self, number: int) -> int:
        """Returns the largest `number` that any rank passed."""
        return max(self._control.gather(number))

    def all_failed(self) -> bool:
        """After an error, returns whether every rank met it.

        If not, the others are waiting in some collective, and this rank must not begin another.
        """
        import torch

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
        return World(self.world.rank, self.world.size, group)


def on_first_rank(work: Callable[[], _Result]) -> _Result:
    """Calls `World.on_first` on the default process group, for code that runs inside another program's trainer."""
    return World.current().on_first(work)


def gather_objects(value: object) -> list[Any]:
    """Calls `World.gather` on the default process group, over which a Megatron model is always spread."""
    return World.current().gather(value)


def collective_device(group: ProcessGroup | None = None) -> torch.device:
    """Returns the device on which a process group, by default torch's own, needs its tensors."""
    import torch
    import torch.distributed as dist

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or dist.get_backend(group) == "gloo":
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())
