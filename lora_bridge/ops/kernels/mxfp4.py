"""Unpacking MXFP4 in one pass. quant/mxfp4.py describes the format."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_bridge.ops.kernels import launching_on

BLOCKS_AT_ONCE = 128


def unpack(blocks_EOG16: Tensor, scales_EOG: Tensor, dtype: torch.dtype) -> Tensor:
    values_EOG32 = blocks_EOG16.new_empty(*scales_EOG.shape, 32, dtype=dtype)
    count = scales_EOG.numel()
    with launching_on(values_EOG32):
        unpack_kernel[(triton.cdiv(count, BLOCKS_AT_ONCE),)](
            blocks_EOG16.contiguous(), scales_EOG.contiguous(), values_EOG32, count, BLOCKS=BLOCKS_AT_ONCE
        )
    return values_EOG32.flatten(2)


@triton.jit
def _decode(nibbles):
    # The sign, exponent and mantissa bits, moved to their places in an fp16, read as the value times 2^-14.
    bits = ((nibbles & 8) << 12) | ((nibbles & 7) << 9)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def load_blocks(packed, scales, blocks, inside):
    """Returns the fp32 values, [blocks, 32], of the blocks at these indices. Those that are not `inside` are zero."""
    pairs = tl.load(packed + blocks[:, None] * 16 + tl.arange(0, 16)[None, :], mask=inside[:, None], other=0)
    pairs = pairs.to(tl.int32)
    # A scale is an fp32's exponent. The smallest, 2^-127, lies below those and is the top bit of the mantissa.
    exponents = tl.load(scales + blocks, mask=inside, other=0).to(tl.int32)
    scale = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)
    return tl.interleave(_decode(pairs), _decode(pairs >> 4)) * scale[:, None]


@triton.jit
def unpack_kernel(packed, scales, values, count, BLOCKS: tl.constexpr):
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    result = load_blocks(packed, scales, blocks, blocks < count).to(values.dtype.element_ty)
    tl.store(values + blocks[:, None] * 32 + tl.arange(0, 32)[None, :], result, mask=blocks[:, None] < count)
