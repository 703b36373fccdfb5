"""The ranks of a run: which one this process is, and how ranks share values and work.

torch is imported only by the calls that communicate, so the checks at start-up can ask for the rank without it.
"""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from lora_bridge.errors import Interrupted, UserError
from lora_bridge.terminal import show

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

    from lora_bridge.heartbeat import Heartbeat

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# The default of `parallel.timeout`, in seconds.
DEFAULT_TIMEOUT = 3600.0
_SECONDS_BEFORE_WARNING = 30.0
_ARRIVALS_KEY = "lora_bridge/arrivals"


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

    `group` is None for torch's default process group. A world of one rank never communicates. Without a `heartbeat`,
    a wait for slow work is bounded by the group's timeout.
    """

    rank: int
    size: int
    group: ProcessGroup | None = None
    heartbeat: Heartbeat | None = None

    @classmethod
    def current(cls) -> World:
        """Returns the ranks of the default process group, or this process alone if there is no group."""
        import torch.distributed as dist

        from lora_bridge.heartbeat import current_heartbeat

        if not dist.is_initialized():
            return ALONE
        return cls(dist.get_rank(), dist.get_world_size(), heartbeat=current_heartbeat())

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def waiting(self) -> AbstractContextManager[None]:
        """Returns a context that the ranks leave together, however long the slowest takes. It may hold collectives."""
        return nullcontext() if self.heartbeat is None else self.heartbeat.waiting()

    def on_first(self, work: Callable[[], _Result]) -> _Result:
        """Runs `work` on the first rank, for any length of time. Every rank gets its result, or raises if it does.

        The result must hold no tensors.
        """
        if self.size == 1:
            return work()
        import torch.distributed as dist

        result, error = self._attempt(work if self.is_first else lambda: None)
        outcome: list[Any] = [result, self._for_other_ranks(error)]
        dist.broadcast_object_list(outcome, src=self._first_global_rank(), group=self.group)
        _raise_first(error, outcome[1])
        return outcome[0]

    def on_each(self, work: Callable[[], _Result]) -> _Result:
        """Runs `work` on every rank, waits for the slowest, and returns this rank's result. If one raises, all do.

        `work` must not communicate, since a rank that failed would leave the others in its collective.
        """
        if self.size == 1:
            return work()
        result, error = self._attempt(work)
        _raise_first(error, *self.gather(self._for_other_ranks(error)))
        return result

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
        shares = self.gather(self.on_each(lambda: work(items[self.rank :: self.size])))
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

    def _attempt(self, work: Callable[[], Any]) -> tuple[Any, Exception | None]:
        """Returns the result of `work` or its error, once every rank has one or the other."""
        with self.waiting():
            try:
                return work(), None
            except Exception as error:
                return None, error

    def _for_other_ranks(self, error: Exception | None) -> Exception | None:
        """Returns what the other ranks should raise for this rank's `error`. Not every exception can be sent."""
        if error is None or isinstance(error, Interrupted) or (self.is_first and isinstance(error, UserError)):
            return error
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        return UserError(f"Rank {self.rank} failed: {cause}")

    def _first_global_rank(self) -> int:
        import torch.distributed as dist

        return 0 if self.group is None else dist.get_global_rank(self.group, 0)


ALONE = World(rank=0, size=1)


def _raise_first(*errors: Exception | None) -> None:
    for error in errors:
        if error is not None:
            raise error


def on_first_rank(work: Callable[[], _Result]) -> _Result:
    """Calls `World.on_first` on the default process group, for code that runs inside another program's trainer."""
    return World.current().on_first(work)


def require_every_rank(advice: str) -> None:
    """Waits until every rank has called this, for work that a user's program may wrongly start on one rank alone.

    It counts them in the default group's store, since a collective would be paired with whichever one the others are
    in. `advice` is shown after a while, and is raised as a UserError when the store's timeout passes.
    """
    import torch.distributed as dist

    store: Any = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    size = dist.get_world_size()
    goal = math.ceil(store.add(_ARRIVALS_KEY, 1) / size) * size

    def all_arrive_within(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while store.add(_ARRIVALS_KEY, 0) < goal:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    if all_arrive_within(_SECONDS_BEFORE_WARNING):
        return
    show(f"warning: Rank {dist.get_rank()} is waiting for the others. {advice}", file=sys.stderr)
    if not all_arrive_within(store.timeout.total_seconds()):
        store.add(_ARRIVALS_KEY, -1)
        raise UserError(f"Rank {dist.get_rank()} has waited in vain for the others. {advice}")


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
