"""The grouped product with frozen base weights, which are too large to pad, cast or copy as a whole.

Shapes: T routed tokens, sorted by expert; E experts; I input features; O output features.
"""

from abc import ABC, abstractmethod
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lora_bridge.adapters.grouped import ALIGNMENT, TokenGroups, loop_gemm, torch_gemm
from lora_bridge.adapters.precision import matmul_dtype

# Packed experts are unpacked this many elements at a time: on a CPU, few enough to be reused from the allocator.
_UNPACKED_ELEMENTS = {"cpu": 2**22, "other": 2**27}


class PackedStack(nn.Module, ABC):
    """Expert weights of `shape` [E, O, I], stored in fewer bits. They stand for values of `dtype`."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.dtype = shape, dtype

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    @abstractmethod
    def unpack(self, experts: slice, dtype: torch.dtype) -> Tensor: ...


def frozen_gemm(x_TI: Tensor, weight_EOI: Tensor | PackedStack, groups: TokenGroups) -> Tensor:
    if isinstance(weight_EOI, PackedStack):
        return _Unpacking.apply(x_TI, weight_EOI, groups)
    if weight_EOI.requires_grad:  # the user has unfrozen it
        return loop_gemm(x_TI.to(weight_EOI.dtype), weight_EOI, groups)
    is_aligned = not any(size % ALIGNMENT for size in weight_EOI.shape[1:])
    if is_aligned and _has_grouped_kernel(x_TI.device, weight_EOI.dtype):
        return torch_gemm(x_TI.to(weight_EOI.dtype), weight_EOI, groups)
    return _ExpertByExpert.apply(x_TI, weight_EOI, groups.counts)


@cache
def _has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 0)


def _multiply(x_TI: Tensor, weight_EIO: Tensor, counts: list[int]) -> Tensor:
    dtype = matmul_dtype(x_TI.device, torch.promote_types(x_TI.dtype, weight_EIO.dtype))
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


def _multiply_packed(x_TI: Tensor, stack: PackedStack, groups: TokenGroups, transposed: bool) -> Tensor:
    dtype, (num_experts, *features) = matmul_dtype(x_TI.device, x_TI.dtype), stack.shape
    at_once = max(1, _UNPACKED_ELEMENTS["cpu" if x_TI.is_cpu else "other"] // (features[0] * features[1]))
    results, start = [x_TI.new_empty(0, features[transposed])], 0
    for first in range(0, num_experts, at_once):
        experts = slice(first, first + at_once)
        counts = groups.counts[experts]
        if rows := sum(counts):
            weight = stack.unpack(experts, dtype)
            few = TokenGroups.from_counts(counts, x_TI.device)
            results.append(frozen_gemm(x_TI[start : start + rows], weight.mT if transposed else weight, few))
            start += rows
    return torch.cat(results)


class _Unpacking(torch.autograd.Function):
    """Unpacks a few experts at a time, in forward and again in backward, so that no unpacked copy is kept."""

    @staticmethod
    def forward(ctx: Any, x_TI: Tensor, stack: PackedStack, groups: TokenGroups) -> Tensor:
        ctx.stack, ctx.groups = stack, groups
        return _multiply_packed(x_TI, stack, groups, transposed=False)

    @staticmethod
    def backward(ctx: Any, grad_TO: Tensor) -> tuple[Tensor, None, None]:
        return _multiply_packed(grad_TO.contiguous(), ctx.stack, ctx.groups, transposed=True), None, None
