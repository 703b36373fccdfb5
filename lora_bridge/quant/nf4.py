"""Expert weights in NF4, QLoRA's 4-bit format, with the bytes and scales that bitsandbytes gives.

An expert's [O, I] matrix is read row by row in blocks of 64 values. A block's scale is its largest magnitude, and each
value is the nearest of 16 levels, high nibble first. The scales are not quantised again.

Shapes: O output features; I input features; C bytes of codes in one expert; B its blocks.
"""

import math
from functools import cache, partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_bridge.errors import UserError
from lora_bridge.ops.registry import FastPath
from lora_bridge.quant.scaled import ScaledStack, check_gemm, check_unpacking

_BLOCK = 64
_BINS_PER_UNIT = 32
# Quantiles of the normal distribution, from appendix E of the QLoRA paper.
_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def _example(device: torch.device, dtype: torch.dtype, block: tuple[int, int] | None) -> ScaledStack:
    weight_EOI = torch.randn(3, 160, 3 * _BLOCK, generator=torch.Generator().manual_seed(0), device="cpu")
    return Nf4Stack.quantize(weight_EOI, dtype, device, part_rows=160)


class Nf4Stack(ScaledStack):
    unpacking = FastPath("NF4 unpacking", partial(check_unpacking, _example))
    gemm = FastPath("NF4 grouped GEMM", partial(check_gemm, _example), fallback="experts are unpacked for every use")

    @classmethod
    def empty(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device, part_rows: int) -> Self:
        num_experts, out_features, in_features = shape
        if part_rows * in_features % _BLOCK:
            raise UserError(
                f"NF4 needs whole blocks of {_BLOCK} values, and this model's experts are {part_rows} x {in_features}. "
                "Set model.quantize to fp8 or null."
            )
        size = out_features * in_features
        codes_EC = torch.empty(num_experts, size // 2, dtype=torch.uint8, device=device)
        scales_EB = torch.empty(num_experts, size // _BLOCK, dtype=torch.float32, device=device)
        return cls(shape, dtype, codes_EC, scales_EB, (1, _BLOCK))

    def kernel_levels(self) -> Tensor:
        return _levels(self.device)

    def _encode(self, weight_OI: Tensor, codes_C: Tensor, scales: Tensor) -> None:
        blocks = weight_OI.view(-1, _BLOCK)
        scales.copy_(blocks.abs().amax(1))
        # Dividing would round differently from bitsandbytes, which multiplies by the reciprocal.
        scaled = blocks * scales.clamp(min=1e-38).reciprocal()[:, None]
        codes = _nearest_codes(scaled.flatten())
        codes_C.copy_(codes[::2] * 16 + codes[1::2])

    def _decode(self, codes_C: Tensor, scales: Tensor, out_OI: Tensor) -> None:
        blocks = out_OI.view(-1, _BLOCK)
        # On a CPU, gather along rows is several times as fast as index_select.
        indices = codes_C.view(-1, math.gcd(len(codes_C), 1024)).long()
        pairs = _pairs(self.device).expand(len(indices), -1)
        torch.gather(pairs, 1, indices, out=blocks.view(torch.int64).view_as(indices))
        blocks.mul_(scales[:, None])


def _nearest_codes(values: Tensor) -> Tensor:
    """Returns the nearest level to each value in [-1, 1], or the lower of two.

    The range is cut into bins so narrow that each holds at most one midpoint between levels. A look-up and a comparison
    then do the work of a search, which is slow on a CPU.
    """
    levels = _levels(values.device)
    midpoints = (levels[:-1] + levels[1:]) / 2
    edges = torch.arange(-_BINS_PER_UNIT, _BINS_PER_UNIT + 1, device=values.device) / _BINS_PER_UNIT
    lowest_codes = torch.bucketize(edges, midpoints, out_int32=True)
    next_midpoints = F.pad(midpoints, (0, 1), value=math.inf)[lowest_codes]
    bins = (values * _BINS_PER_UNIT).floor_().int().add_(_BINS_PER_UNIT).clamp_(0, 2 * _BINS_PER_UNIT)
    return lowest_codes.float().index_select(0, bins).add_(values > next_midpoints.index_select(0, bins))


@cache
def _levels(device: torch.device) -> Tensor:
    return torch.tensor(_LEVELS, dtype=torch.float32, device=device)


@cache
def _pairs(device: torch.device) -> Tensor:
    """Returns each byte's two levels, viewed as one integer so that a single look-up fetches both."""
    levels = _levels(device)
    return torch.cartesian_prod(levels, levels).contiguous().view(torch.int64).flatten()
