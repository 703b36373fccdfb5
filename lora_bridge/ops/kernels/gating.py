"""An expert's bias, gated activation and routing weight in one pass, which keeps only its input for backward.

Shapes: T routed tokens; E experts; F expert width; O = 2 F, gate and up together.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from lora_bridge.ops.kernels import launching_on


class Gating(NamedTuple):
    """Holds the constants of the gated activation `(up + shift) * gate * sigmoid(alpha * gate)`.

    Beforehand, gate is clamped to at most `limit`, and up to within `limit` of zero.
    """

    interleaved: bool
    alpha: float
    limit: float
    shift: float


def gated(gating: Gating, wide_TO: Tensor, scales_T: Tensor, bias_EO: Tensor | None, expert_T: Tensor) -> Tensor:
    """Adds each row's expert bias, applies the gated activation, and multiplies the row by its scale.

    The result is differentiable in `wide_TO` and `scales_T`.
    """
    bias_EO = None if bias_EO is None else bias_EO.contiguous()
    return _Gated.apply(wide_TO.contiguous(), scales_T.contiguous(), bias_EO, expert_T, gating)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, wide_TO: Tensor, scales_T: Tensor, bias_EO: Tensor | None, expert_T: Tensor, gating: Gating
    ) -> Tensor:
        ctx.save_for_backward(wide_TO, scales_T, bias_EO, expert_T)
        active_TF = wide_TO.new_empty(len(wide_TO), wide_TO.shape[1] // 2)
        ctx.constants = constants(gating, active_TF.shape[1])
        with launching_on(wide_TO):
            forward_kernel[(len(wide_TO),)](wide_TO, scales_T, bias_EO, expert_T, active_TF, **ctx.constants)
        return active_TF

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_TF: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        inputs = ctx.saved_tensors
        grad_TO, grad_T = torch.empty_like(inputs[0]), torch.empty_like(inputs[1])
        backward_kernel[(len(grad_T),)](*inputs, grad_TF.contiguous(), grad_TO, grad_T, **ctx.constants)
        return grad_TO, grad_T, None, None, None


def constants(gating: Gating, width: int) -> dict[str, Any]:
    block = min(1024, triton.next_power_of_2(width))
    return {"WIDTH": width, "BLOCK": block, **{key.upper(): value for key, value in gating._asdict().items()}}


@triton.jit
def _load_halves(row_O, first, WIDTH: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED:
        at = 2 * first + tl.arange(0, 2 * BLOCK)
        gate, up = tl.split(tl.reshape(tl.load(row_O + at, mask=at < 2 * WIDTH, other=0.0), (BLOCK, 2)))
    else:
        at = first + tl.arange(0, BLOCK)
        gate = tl.load(row_O + at, mask=at < WIDTH, other=0.0)
        up = tl.load(row_O + WIDTH + at, mask=at < WIDTH, other=0.0)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _load_capped(wide_TO, bias_EO, expert_T, row, first, WIDTH, BLOCK, INTERLEAVED, LIMIT):
    """Returns gate and up, with their bias and clamped, and then a mask for each of where it was not clamped.

    Unlike `tl.minimum`, these comparisons let a NaN through.
    """
    gate, up = _load_halves(wide_TO + row * 2 * WIDTH, first, WIDTH, BLOCK, INTERLEAVED)
    if bias_EO is not None:
        gate_bias, up_bias = _load_halves(
            bias_EO + tl.load(expert_T + row) * 2 * WIDTH, first, WIDTH, BLOCK, INTERLEAVED
        )
        gate, up = gate + gate_bias, up + up_bias
    capped_up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return tl.where(gate > LIMIT, LIMIT, gate), capped_up, gate <= LIMIT, capped_up == up


@triton.jit
def forward_kernel(
    wide_TO,
    scales_T,
    bias_EO,
    expert_T,
    active_TF,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    scale = tl.load(scales_T + row).to(tl.float32)
    for first in range(0, WIDTH, BLOCK):
        gate, up, _gate_is_free, _up_is_free = _load_capped(
            wide_TO, bias_EO, expert_T, row, first, WIDTH, BLOCK, INTERLEAVED, LIMIT
        )
        active = scale * (up + SHIFT) * gate * tl.sigmoid(ALPHA * gate)
        at = first + tl.arange(0, BLOCK)
        tl.store(active_TF + row * WIDTH + at, active.to(active_TF.dtype.element_ty), mask=at < WIDTH)


@triton.jit
def backward_kernel(
    wide_TO,
    scales_T,
    bias_EO,
    expert_T,
    grad_TF,
    grad_TO,
    grad_T,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    scale = tl.load(scales_T + row).to(tl.float32)
    grad_O = grad_TO + row * 2 * WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        gate, up, gate_is_free, up_is_free = _load_capped(
            wide_TO, bias_EO, expert_T, row, first, WIDTH, BLOCK, INTERLEAVED, LIMIT
        )
        at = first + tl.arange(0, BLOCK)
        grad = tl.load(grad_TF + row * WIDTH + at, mask=at < WIDTH, other=0.0).to(tl.float32)
        sigmoid = tl.sigmoid(ALPHA * gate)
        total += grad * (up + SHIFT) * gate * sigmoid
        swish_grad = sigmoid * (1 + ALPHA * gate * (1 - sigmoid))
        grad_gate = tl.where(gate_is_free, grad * scale * (up + SHIFT) * swish_grad, 0.0).to(grad_TO.dtype.element_ty)
        grad_up = tl.where(up_is_free, grad * scale * gate * sigmoid, 0.0).to(grad_TO.dtype.element_ty)
        if INTERLEAVED:
            both = 2 * first + tl.arange(0, 2 * BLOCK)
            tl.store(grad_O + both, tl.interleave(grad_gate, grad_up), mask=both < 2 * WIDTH)
        else:
            tl.store(grad_O + at, grad_gate, mask=at < WIDTH)
            tl.store(grad_O + WIDTH + at, grad_up, mask=at < WIDTH)
    tl.store(grad_T + row, tl.sum(total, 0).to(grad_T.dtype.element_ty))
