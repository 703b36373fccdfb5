"""How the ranks agree on what the first one read or wrote, and on when to stop."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lora_bridge.distributed import collective_device, on_first_rank

Result = TypeVar("Result")

# A rank that dies closes its sockets, which ends the wait at once. This bounds only a slow disk.
_DISK_PATIENCE = timedelta(hours=2)
_FAILURE_PATIENCE = timedelta(seconds=30)


class Ranks:
    """Talks over gloo groups of its own, so a message is never taken for one of the engine's collectives."""

    def __init__(self) -> None:
        is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        self.is_first = is_alone or dist.get_rank() == 0
        self._group: Any = None if is_alone else dist.new_group(backend="gloo", timeout=_DISK_PATIENCE)
        # Not monitored_barrier on the same group: only the first rank heeds that one's timeout.
        self._failure_group: Any = None if is_alone else dist.new_group(backend="gloo", timeout=_FAILURE_PATIENCE)

    def close(self) -> None:
        if self._group is not None:
            dist.destroy_process_group(self._failure_group)
            dist.destroy_process_group(self._group)
            self._group = self._failure_group = None

    def on_first(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on the first rank. Every rank gets its result, which must be small, or its UserError."""
        return work() if self._group is None else on_first_rank(work, self._group)

    def copy_from_first(self, tensor: Tensor) -> None:
        if self._group is not None:
            travelling = tensor.to(collective_device())
            dist.broadcast(travelling, 0)
            tensor.copy_(travelling)

    def largest(self, number: int) -> int:
        if self._group is None:
            return number
        value = torch.tensor([number], device="cpu")
        dist.all_reduce(value, dist.ReduceOp.MAX, group=self._group)
        return int(value)

    def all_arrive(self) -> bool:
        """After an error: did every rank meet it? If not, the rest are in some collective, and none may be begun."""
        if self._group is not None:
            try:
                dist.all_reduce(torch.zeros(1, device="cpu"), group=self._failure_group)
            except RuntimeError:
                return False
        return True
