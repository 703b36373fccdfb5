"""The grouped product with frozen base weights, which are too large to pad, cast or copy as a whole.

Shapes: T routed tokens, sorted by expert; E experts; I input features; O output features.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from lora_bridge.adapters.grouped import ALIGNMENT, TokenGroups, loop_product, torch_product
from lora_bridge.adapters.precision import product_dtype


def frozen_product(x_TI: Tensor, weight_EOI: Tensor, groups: TokenGroups) -> Tensor:
    if weight_EOI.requires_grad:  # the user has unfrozen it
        return loop_product(x_TI.to(weight_EOI.dtype), weight_EOI, groups)
    is_aligned = not any(size % ALIGNMENT for size in weight_EOI.shape[1:])
    if is_aligned and _has_grouped_kernel(x_TI.device, weight_EOI.dtype):
        return torch_product(x_TI.to(weight_EOI.dtype), weight_EOI, groups)
    return _ExpertByExpert.apply(x_TI, weight_EOI, groups.counts)


@cache
def _has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 0)


def _multiply(x_TI: Tensor, weight_EIO: Tensor, counts: list[int]) -> Tensor:
    dtype = product_dtype(x_TI.device, torch.promote_types(x_TI.dtype, weight_EIO.dtype))
    y_TO = x_TI.new_empty(len(x_TI), weight_EIO.shape[2], dtype=dtype)
    # One buffer for the cast of every expert: allocating each anew costs more than the cast.
    widened_IO = None if weight_EIO.dtype == dtype else torch.empty_like(weight_EIO[0], dtype=dtype)
    for run, result, weight_IO in zip(x_TI.to(dtype).split(counts), y_TO.split(counts), weight_EIO, strict=True):
        if len(run):
            torch.mm(run, weight_IO if widened_IO is None else widened_IO.copy_(weight_IO), out=result)
    return y_TO.to(x_TI.dtype)


class _ExpertByExpert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TI: Tensor, weight_EOI: Tensor, counts: list[int]) -> Tensor:
        ctx.save_for_backward(weight_EOI)
        ctx.counts = counts
        return _multiply(x_TI, weight_EOI.mT, counts)

    @staticmethod
    def backward(ctx: Any, grad_TO: Tensor) -> tuple[Tensor, None, None]:
        (weight_EOI,) = ctx.saved_tensors
        return _multiply(grad_TO.contiguous(), weight_EOI, ctx.counts), None, None
