"""Keeps the inputs of recomputed layers in host memory between the forward pass and the backward pass.

With recompute, those inputs are the only activations that add up over the layers.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


def offload_checkpoints(layers: Iterable[Any]) -> None:
    """Changes layers in which transformers' recompute is already on."""
    for layer in layers:
        layer._gradient_checkpointing_func = partial(_offloaded, layer._gradient_checkpointing_func)


def _offloaded(checkpoint: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # A checkpoint saves its inputs through these hooks, and what is inside it through its own.
    with saved_tensors_hooks(_to_host, _to_device):
        return checkpoint(*args, **kwargs)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    """Copies to pinned memory without waiting. Only the copy back reads it, and that is later on the same stream."""
    return tensor.detach().to("cpu", non_blocking=True, copy=True), tensor.device


def _to_device(saved: tuple[Tensor, torch.device]) -> Tensor:
    tensor, device = saved
    return tensor.to(device, non_blocking=True)
