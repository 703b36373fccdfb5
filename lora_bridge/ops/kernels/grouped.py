"""Triton kernels for the adapters' grouped GEMM. They read offsets on the device, and use no atomics.

Shapes: T routed tokens, sorted by expert; E experts; I input features; O output features.
"""

import triton
import triton.language as tl


@triton.jit
def find_tile(offsets_E, tile, NUM_EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_T: tl.constexpr):
    """Returns the expert of the `tile`-th tile of rows, the tile's first row, and the end of that expert's rows.

    The grid is sized for the worst case, since the host does not know the counts. A spare tile gets an end of 0.
    """
    experts = tl.arange(0, BLOCK_E)
    ends = tl.load(offsets_E + experts, mask=experts < NUM_EXPERTS, other=0)
    starts = tl.load(offsets_E + experts - 1, mask=(experts > 0) & (experts < NUM_EXPERTS), other=0)
    tiles = tl.cdiv(ends - starts, BLOCK_T)
    first_tiles = tl.cumsum(tiles, 0) - tiles
    is_mine = (first_tiles <= tile) & (tile < first_tiles + tiles)
    expert = tl.sum(tl.where(is_mine, experts, 0), 0).to(tl.int64)
    start = tl.sum(tl.where(is_mine, starts + (tile - first_tiles) * BLOCK_T, 0), 0)
    return expert, start, tl.sum(tl.where(is_mine, ends, 0), 0)


@triton.jit
def gemm_kernel(
    x_TI,
    weight_EOI,
    add_TO,
    y_TO,
    offsets_E,
    NUM_EXPERTS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    STRIDE_O: tl.constexpr,
    STRIDE_I: tl.constexpr,
    HAS_ADD: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_O: tl.constexpr,
    BLOCK_I: tl.constexpr,
):
    """y = add + x @ weight[expert].T for one tile of one expert's rows. The weight is cast as it is read."""
    expert, start, end = find_tile(offsets_E, tl.program_id(0), NUM_EXPERTS, BLOCK_E, BLOCK_T)
    if end > 0:
        rows = (start + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
        outs = (tl.program_id(1) * BLOCK_O + tl.arange(0, BLOCK_O))[None, :]
        weight_O = weight_EOI + expert * (OUT * IN) + outs * STRIDE_O
        total = tl.zeros((BLOCK_T, BLOCK_O), tl.float32)
        for first in range(0, IN, BLOCK_I):
            ins = first + tl.arange(0, BLOCK_I)
            x = tl.load(x_TI + rows * IN + ins[None, :], mask=(rows < end) & (ins[None, :] < IN), other=0.0)
            weight = tl.load(weight_O + ins[:, None] * STRIDE_I, mask=(ins[:, None] < IN) & (outs < OUT), other=0.0)
            total = tl.dot(x, weight.to(x.dtype), total, input_precision="ieee")
        inside = (rows < end) & (outs < OUT)
        if HAS_ADD:
            total += tl.load(add_TO + rows * OUT + outs, mask=inside, other=0.0).to(tl.float32)
        tl.store(y_TO + rows * OUT + outs, total.to(y_TO.dtype.element_ty), mask=inside)


@triton.jit
def weight_gradient_kernel(
    grad_TO,
    x_TI,
    grad_EOI,
    offsets_E,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_O: tl.constexpr,
    BLOCK_I: tl.constexpr,
):
    """One tile of grad.T @ x, summed in order over one expert's rows. An idle expert's tile is zero."""
    expert = tl.program_id(0)
    start = tl.load(offsets_E + expert - 1, mask=expert > 0, other=0)
    end = tl.load(offsets_E + expert)
    outs = tl.program_id(1) * BLOCK_O + tl.arange(0, BLOCK_O)
    ins = (tl.program_id(2) * BLOCK_I + tl.arange(0, BLOCK_I))[None, :]
    total = tl.zeros((BLOCK_O, BLOCK_I), tl.float32)
    for first in range(start, end, BLOCK_T):
        rows = (first + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
        grad = tl.load(grad_TO + rows * OUT + outs[None, :], mask=(rows < end) & (outs[None, :] < OUT), other=0.0)
        x = tl.load(x_TI + rows * IN + ins, mask=(rows < end) & (ins < IN), other=0.0)
        total = tl.dot(tl.trans(grad), x, total, input_precision="ieee")
    target = grad_EOI + expert.to(tl.int64) * (OUT * IN) + outs[:, None] * IN + ins
    tl.store(target, total.to(grad_EOI.dtype.element_ty), mask=(outs[:, None] < OUT) & (ins < IN))
