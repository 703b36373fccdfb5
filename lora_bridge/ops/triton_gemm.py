"""The `triton` backend: one launch a grouped GEMM, with the factor's cast and the add to the base output fused in.

Shapes: T routed tokens, sorted by expert; E experts; I input features; O output features.
"""

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from lora_bridge.adapters.grouped import FusedGemm, TokenGroups
from lora_bridge.errors import UserError
from lora_bridge.ops.kernels import block_size, launching_on, triton_unsupported_reason


def load_triton_gemm(device: torch.device, dtype: torch.dtype) -> FusedGemm:
    if unsupported_reason := triton_unsupported_reason(device):
        raise UserError(unsupported_reason)
    return TritonGemm()


class TritonGemm(FusedGemm):
    def __call__(self, x_TI: Tensor, weight_EOI: Tensor, groups: TokenGroups, add_TO: Tensor | None = None) -> Tensor:
        add_TO = None if add_TO is None else add_TO.contiguous()
        return _Gemm.apply(x_TI.contiguous(), weight_EOI.contiguous(), groups.offsets_E, add_TO)


@cache
def gemm_constants(num_experts: int, in_features: int, out_features: int, transposed: bool, itemsize: int) -> dict:
    """Returns the GEMM kernel's compile-time constants: sizes, strides and tile sizes.

    One dimension is the small LoRA rank, so memory traffic along the other limits the speed, and it gets wide tiles.
    """
    block_o = block_size(out_features, 128 if in_features <= 64 else 64)
    return {
        "NUM_EXPERTS": num_experts,
        "IN": in_features,
        "OUT": out_features,
        "STRIDE_O": 1 if transposed else in_features,
        "STRIDE_I": out_features if transposed else 1,
        "BLOCK_E": block_size(num_experts),
        "BLOCK_T": 64,
        "BLOCK_O": block_o,
        "BLOCK_I": block_size(in_features, (256 if block_o <= 32 else 128) // itemsize),
    }


@cache
def gradient_constants(in_features: int, out_features: int, itemsize: int) -> dict:
    widest = 128 if min(in_features, out_features) <= 32 else 64
    blocks = {
        "BLOCK_T": 128 // itemsize,
        "BLOCK_O": block_size(out_features, widest),
        "BLOCK_I": block_size(in_features, widest),
    }
    return {"IN": in_features, "OUT": out_features, **blocks}


@cache
def _kernels() -> Any:
    return import_module("lora_bridge.ops.kernels.grouped")


def _multiply(x_TI: Tensor, weight_EOI: Tensor, offsets_E: Tensor, add_TO: Tensor | None, transposed: bool) -> Tensor:
    num_experts, out_features = len(weight_EOI), weight_EOI.shape[2 if transposed else 1]
    y_TO = x_TI.new_empty(len(x_TI), out_features)
    if len(x_TI):
        sizes = gemm_constants(num_experts, x_TI.shape[1], out_features, transposed, x_TI.element_size())
        # Each expert with rows may end on a part-filled tile.
        grid = (len(x_TI) // sizes["BLOCK_T"] + min(num_experts, len(x_TI)), -(-out_features // sizes["BLOCK_O"]))
        operands = (x_TI, weight_EOI, y_TO if add_TO is None else add_TO, y_TO, offsets_E)
        _kernels().gemm_kernel[grid](*operands, HAS_ADD=add_TO is not None, **sizes)
    return y_TO


def _weight_gradient(grad_TO: Tensor, x_TI: Tensor, weight_EOI: Tensor, offsets_E: Tensor) -> Tensor:
    if not len(x_TI):
        return torch.zeros_like(weight_EOI)
    num_experts, out_features, in_features = weight_EOI.shape
    sizes, grad_EOI = gradient_constants(in_features, out_features, x_TI.element_size()), torch.empty_like(weight_EOI)
    grid = (num_experts, -(-out_features // sizes["BLOCK_O"]), -(-in_features // sizes["BLOCK_I"]))
    _kernels().weight_gradient_kernel[grid](grad_TO, x_TI, grad_EOI, offsets_E, **sizes)
    return grad_EOI


class _Gemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TI: Tensor, weight_EOI: Tensor, offsets_E: Tensor, add_TO: Tensor | None) -> Tensor:
        ctx.save_for_backward(x_TI, weight_EOI, offsets_E)
        with launching_on(x_TI):
            return _multiply(x_TI, weight_EOI, offsets_E, add_TO, transposed=False)

    @staticmethod
    def backward(ctx: Any, grad_TO: Tensor) -> tuple[Tensor | None, Tensor | None, None, Tensor | None]:
        x_TI, weight_EOI, offsets_E = ctx.saved_tensors
        grad_TO = grad_TO.contiguous()
        needs_x, needs_weight, _, needs_add = ctx.needs_input_grad
        grad_TI = _multiply(grad_TO, weight_EOI, offsets_E, None, transposed=True) if needs_x else None
        grad_EOI = _weight_gradient(grad_TO, x_TI, weight_EOI, offsets_E) if needs_weight else None
        return grad_TI, grad_EOI, None, grad_TO if needs_add else None
