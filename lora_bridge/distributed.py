"""Sharing values and work between the ranks of a run."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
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


def gather_objects(value: object) -> list[Any]:
    """Every rank's `value`, which must hold no tensors."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def collective_device() -> torch.device:
    """Where the default process group wants its tensors."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or dist.get_backend() == "gloo":
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())
