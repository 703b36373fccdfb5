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
def decode_blocks(pairs, exponents, dtype: tl.constexpr):
    """Turns [rows, 16 * blocks] bytes and their [rows, blocks] scales into [rows, 32 * blocks] values.

    Each nibble's sign, exponent and mantissa are moved to their places in a 16-bit float, which then reads as the value
    times that float's smallest normal number. Both nibbles move at once, as the halves of one 32-bit word, since in
    decoding these few instructions take as long as reading the weights does.
    """
    half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    shift: tl.constexpr = 6 if dtype == tl.bfloat16 else 9
    words = pairs.to(tl.uint32) * 0x1001
    words = ((words & 0x00080008) << 12) | ((words & 0x00070007) << shift)
    tiny = tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(half, bitcast=True)
    values = tiny * tl.full((), 2.0**126 if dtype == tl.bfloat16 else 2.0**14, half)
    # A scale is an fp32's exponent. The smallest, 2^-127, lies below those and is the top bit of the mantissa.
    scales = tl.maximum(exponents.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    scales = tl.broadcast_to(scales.to(dtype)[:, :, None], (scales.shape[0], scales.shape[1], 32))
    return values.to(dtype) * tl.reshape(scales, values.shape)


@triton.jit
def unpack_kernel(packed, scales, values, count, BLOCKS: tl.constexpr):
    blocks = (tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS))[:, None]
    pairs = tl.load(packed + blocks * 16 + tl.arange(0, 16)[None, :], mask=blocks < count, other=0)
    result = decode_blocks(pairs, tl.load(scales + blocks, mask=blocks < count, other=0), values.dtype.element_ty)
    tl.store(values + blocks * 32 + tl.arange(0, 32)[None, :], result, mask=blocks < count)
