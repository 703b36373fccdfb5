"""Weights in block-quantised FP8, as DeepSeek, Qwen, GLM and MiniMax ship them.

A value is an E4M3 number in one byte. Each block of a matrix, usually 128 x 128, has one scale, and the blocks at the
matrix's far edges may be smaller.

Shapes: E experts; O output features; I input features; C bytes in one expert; P and Q blocks along O and along I.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor

from lora_bridge.ops.registry import FastPath
from lora_bridge.quant.scaled import ScaledStack, check_gemm, check_unpacking

_BLOCK = 128
_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_EXPONENT_BIAS = 127


def stored_block(quantization_config: Mapping[str, Any] | None) -> tuple[int, int] | None:
    """Returns a checkpoint's block size, or None unless all that it quantises is block-quantised FP8."""
    config = quantization_config or {}
    block = config.get("weight_block_size")
    has_other_formats = config.get("expert_dtype", "fp8") != "fp8" or config.get("modules_to_convert")
    if config.get("quant_method") != "fp8" or has_other_formats or not isinstance(block, list | tuple):
        return None
    is_valid = len(block) == 2 and all(isinstance(size, int) and size > 0 for size in block)
    return (block[0], block[1]) if is_valid else None


def even_scales(scales: Tensor, shape: Sequence[int], block: tuple[int, int]) -> Tensor:
    """Returns a stored tensor's scales in fp32, for blocks that divide its last two axes evenly.

    Where an edge block is smaller, all blocks are cut to a common size. Matrices can then be joined, as gate and up
    are, by joining their scales.
    """
    scales = torch.exp2(scales.float() - _EXPONENT_BIAS) if scales.dtype == torch.uint8 else scales.float()
    for axis, size in zip((-2, -1), block, strict=True):
        common = math.gcd(size, shape[axis])
        scales = scales.repeat_interleave(size // common, axis).narrow(axis, 0, shape[axis] // common)
    return scales


def dequantise(weight: Tensor, scales: Tensor, block: Sequence[int] | None) -> Tensor:
    """Returns the fp32 values of a stored matrix or stack, which has one scale, one for each row or one for each block.

    If the scales fit none of those, it raises a ValueError whose text goes after their name.
    """
    values = weight.float()
    if scales.numel() == 1:
        return values.mul_(scales.reshape(()))
    rows, columns = (1, weight.shape[-1]) if scales.shape == (*weight.shape[:-1], 1) else block or (_BLOCK, _BLOCK)
    grid = (math.ceil(size / step) for size, step in zip(weight.shape[-2:], (rows, columns), strict=False))
    if weight.ndim < 2 or scales.shape != (*weight.shape[:-2], *grid):
        raise ValueError(
            f"has the shape {list(scales.shape)}, which does not cover {list(weight.shape)} in blocks of "
            f"{rows} x {columns}."
        )
    scales = even_scales(scales, weight.shape, (rows, columns))
    blocks = values.unflatten(-1, (scales.shape[-1], -1)).unflatten(-3, (scales.shape[-2], -1))
    blocks.mul_(scales[..., :, None, :, None])
    return values


def _example(device: torch.device, dtype: torch.dtype, block: tuple[int, int] | None) -> ScaledStack:
    block = block or (_BLOCK, _BLOCK)
    generator = torch.Generator().manual_seed(0)
    grid = (math.ceil(160 / block[0]), math.ceil(160 / block[1]))
    values_EOI = torch.randn(3, grid[0] * block[0], grid[1] * block[1], generator=generator, device="cpu")
    scales_EPQ = torch.rand(3, *grid, generator=generator, device="cpu")
    return Fp8Stack.of(values_EOI.to(torch.float8_e4m3fn), scales_EPQ, dtype).to(device)


class Fp8Stack(ScaledStack):
    unpacking = FastPath("FP8 unpacking", partial(check_unpacking, _example))
    gemm = FastPath("FP8 grouped GEMM", partial(check_gemm, _example), fallback="experts are unpacked for every use")

    @classmethod
    def of(cls, values_EOI: Tensor, scales_EPQ: Tensor, dtype: torch.dtype) -> Self:
        """Returns the stack of these FP8 numbers, or their bytes, and fp32 scales whose blocks divide them evenly."""
        block = (values_EOI.shape[1] // scales_EPQ.shape[1], values_EOI.shape[2] // scales_EPQ.shape[2])
        codes_EC = values_EOI.view(torch.uint8).contiguous().flatten(1)
        return cls(values_EOI.shape, dtype, codes_EC, scales_EPQ.contiguous(), block)

    @classmethod
    def empty(
        cls,
        shape: torch.Size,
        dtype: torch.dtype,
        device: torch.device,
        part_rows: int,
        block: tuple[int, int] = (_BLOCK, _BLOCK),
    ) -> Self:
        num_experts, out_features, in_features = shape
        grid = (out_features // math.gcd(block[0], part_rows), in_features // math.gcd(block[1], in_features))
        scales_EPQ = torch.empty(num_experts, *grid, dtype=torch.float32, device=device)
        return cls.of(torch.empty(shape, dtype=torch.uint8, device=device), scales_EPQ, dtype)

    def _encode(self, weight_OI: Tensor, codes_C: Tensor, scales: Tensor) -> None:
        blocks = self._in_blocks(weight_OI)
        largest = blocks.abs().amax((1, 3), keepdim=True)
        multipliers = torch.where(largest > 1e-30, _LARGEST / largest, 1.0)
        scales.copy_(multipliers.reciprocal().view_as(scales))
        values = (blocks * multipliers).clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
        codes_C.copy_(values.view(torch.uint8).flatten())

    def _decode(self, codes_C: Tensor, scales: Tensor, out_OI: Tensor) -> None:
        torch.index_select(_levels(self.device), 0, codes_C.int(), out=out_OI.view(-1))
        self._in_blocks(out_OI).mul_(scales[:, None, :, None])

    def _in_blocks(self, matrix_OI: Tensor) -> Tensor:
        return matrix_OI.view(self.scales.shape[1], self.block[0], self.scales.shape[2], self.block[1])


@cache
def _levels(device: torch.device) -> Tensor:
    """Returns each byte's value. On a CPU a look-up is faster than torch's own conversion."""
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().to(device)
