"""Work that one rank does for all."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from lora_bridge.errors import UserError

_Result = TypeVar("_Result")


def on_first_rank(work: Callable[[], _Result], group: Any = None) -> _Result:
    """Runs `work` on rank 0. Every rank gets its result, which must hold no tensors, or raises its UserError."""
    if not dist.is_initialized():
        return work()
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome = [work()]
        except UserError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, src=0, group=group)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]
