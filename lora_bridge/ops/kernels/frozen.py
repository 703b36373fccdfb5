"""A grouped GEMM with frozen expert weights, which it reads as they are stored: packed, or in a plain dtype.

The offsets are read on the device, so the host never waits. An adapter's B can be applied in the same launch.

Shapes: T routed tokens, sorted by expert; E experts; I input features; O output features; R rank.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from lora_bridge.adapters.grouped import LowRank
from lora_bridge.ops.kernels import block_size, launching_on, rows_per_tile
from lora_bridge.ops.kernels.grouped import find_tile
from lora_bridge.ops.kernels.mxfp4 import decode_blocks
from lora_bridge.ops.kernels.scaled import load_scaled_tile


def plain_gemm(weight_EOI: Tensor, x_TI: Tensor, offsets_E: Tensor, low_rank: LowRank | None) -> Tensor:
    """Multiplies each expert's rows by its weight, which may have any strides."""
    return _launch(x_TI, weight_EOI, None, weight_EOI.shape[1], weight_EOI.stride(), offsets_E, low_rank)


def mxfp4_gemm(
    blocks: Tensor,
    scales: Tensor,
    x_TI: Tensor,
    offsets_E: Tensor,
    low_rank: LowRank | None,
    *,
    transposed: bool,
) -> Tensor:
    """Multiplies by MXFP4 weights or, if `transposed`, by their transposes, as the backward pass does."""
    _, rows, blocks_per_row = scales.shape
    sizes = _packed_sizes(rows, 32 * blocks_per_row, transposed)
    return _launch(x_TI, blocks.contiguous(), scales.contiguous(), *sizes, offsets_E, low_rank)


def scaled_gemm(
    codes: Tensor,
    scales: Tensor,
    levels: Tensor | None,
    matrix_shape: Sequence[int],
    block: tuple[int, int],
    x_TI: Tensor,
    offsets_E: Tensor,
    low_rank: LowRank | None,
    *,
    transposed: bool,
) -> Tensor:
    """Multiplies by NF4 weights, whose codes index `levels`, or by FP8 weights, or by the transposes of either."""
    sizes = _packed_sizes(matrix_shape[0], matrix_shape[1], transposed)
    return _launch(x_TI, codes, scales, *sizes, offsets_E, low_rank, levels, block)


def _packed_sizes(rows: int, columns: int, transposed: bool) -> tuple[int, tuple[int, int, int]]:
    """Returns the output's width, and strides that count runs of 32 values. The axis that a run lies along gets 0."""
    runs = columns // 32
    return (columns, (rows * runs, 0, runs)) if transposed else (rows, (rows * runs, runs, 0))


def _launch(
    x_TI: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    out_features: int,
    strides: tuple[int, ...],
    offsets_E: Tensor,
    low_rank: LowRank | None,
    levels: Tensor | None = None,
    block: tuple[int, int] = (1, 32),
) -> Tensor:
    num_rows, in_features = x_TI.shape
    num_experts = len(offsets_E)
    y_TO = x_TI.new_empty(num_rows, out_features)
    if not num_rows:
        return y_TO
    hidden_TR, b_EOR, scale = low_rank or (None, None, 1.0)
    rank = 0 if b_EOR is None else b_EOR.shape[2]
    block_t = rows_per_tile(num_rows, num_experts, x_TI.dtype)
    block_o = max(32, block_size(out_features, 128))
    # Each expert with rows may end on a part-filled tile.
    num_tiles = num_rows // block_t + min(num_experts, num_rows)
    with launching_on(x_TI):
        gemm_kernel[(num_tiles * triton.cdiv(out_features, block_o),)](
            x_TI.contiguous(),
            weight,
            scales,
            levels,
            None if hidden_TR is None else hidden_TR.contiguous(),
            None if b_EOR is None else b_EOR.contiguous(),
            y_TO,
            offsets_E,
            scale,
            NUM_EXPERTS=num_experts,
            IN=in_features,
            OUT=out_features,
            STRIDE_E=strides[0],
            STRIDE_O=strides[1],
            STRIDE_I=strides[2],
            SCALE_ROWS=block[0],
            SCALE_RUNS=block[1] // 32,
            RANK=rank,
            B_STRIDE_E=0 if b_EOR is None or len(b_EOR) == 1 else out_features * rank,
            BLOCK_E=block_size(num_experts),
            BLOCK_T=block_t,
            BLOCK_O=block_o,
            BLOCK_I=128 // x_TI.element_size(),
            BLOCK_R=block_size(rank, 32),
            num_warps=8 if block_t == 128 else 4,
        )
    return y_TO


@triton.jit
def _load_packed_tile(
    packed,
    scales,
    levels,
    expert,
    first_row,
    first_run,
    NUM_ROWS: tl.constexpr,
    RUNS_PER_ROW: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_RUNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    dtype: tl.constexpr,
):
    """Decodes a tile of one expert's matrix, in the orientation in which it is stored."""
    if scales.dtype.element_ty == tl.float32:
        tile = load_scaled_tile(
            packed,
            scales,
            levels,
            expert,
            first_row,
            first_run,
            NUM_ROWS,
            RUNS_PER_ROW,
            SCALE_ROWS,
            SCALE_RUNS,
            TILE_ROWS,
            TILE_COLUMNS,
        ).to(dtype)
    else:  # MXFP4, whose blocks are runs and whose scales are bytes
        packed += expert * (NUM_ROWS * RUNS_PER_ROW) * 16
        scales += expert * (NUM_ROWS * RUNS_PER_ROW)
        rows = (first_row + tl.arange(0, TILE_ROWS))[:, None]
        runs = (first_run + tl.arange(0, TILE_COLUMNS // 32))[None, :]
        columns = (first_run * 16 + tl.arange(0, TILE_COLUMNS // 2))[None, :]
        pairs_at = packed + rows * (RUNS_PER_ROW * 16) + columns
        pairs = tl.load(pairs_at, mask=(rows < NUM_ROWS) & (columns < RUNS_PER_ROW * 16), other=0)
        exponents_at = scales + rows * RUNS_PER_ROW + runs
        exponents = tl.load(exponents_at, mask=(rows < NUM_ROWS) & (runs < RUNS_PER_ROW), other=0)
        tile = decode_blocks(pairs, exponents, dtype)
    return tile


@triton.jit
def gemm_kernel(
    x_TI,
    weights,
    scales,
    levels,
    hidden_TR,
    b_EOR,
    y_TO,
    offsets_E,
    adapter_scale,
    NUM_EXPERTS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    STRIDE_E: tl.constexpr,
    STRIDE_O: tl.constexpr,
    STRIDE_I: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_RUNS: tl.constexpr,
    RANK: tl.constexpr,
    B_STRIDE_E: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_O: tl.constexpr,
    BLOCK_I: tl.constexpr,
    BLOCK_R: tl.constexpr,
):
    """Computes one tile of y, transposed: weight @ x.T. Tensor cores want the first operand tall, and rows are few."""
    # Neighbouring programs take the same rows, so that x and one expert's weight stay in the L2 cache.
    tiles_per_row: tl.constexpr = (OUT + BLOCK_O - 1) // BLOCK_O
    expert, start, end = find_tile(offsets_E, tl.program_id(0) // tiles_per_row, NUM_EXPERTS, BLOCK_E, BLOCK_T)
    if end > 0:
        first_out = tl.program_id(0) % tiles_per_row * BLOCK_O
        outs = (first_out + tl.arange(0, BLOCK_O))[:, None]
        rows = (start + tl.arange(0, BLOCK_T)).to(tl.int64)[None, :]
        total = tl.zeros((BLOCK_O, BLOCK_T), tl.float32)
        if RANK > 0:
            for first_rank in range(0, RANK, BLOCK_R):
                ranks = first_rank + tl.arange(0, BLOCK_R)
                b_at = b_EOR + expert * B_STRIDE_E + outs * RANK + ranks[None, :]
                b = tl.load(b_at, mask=(outs < OUT) & (ranks[None, :] < RANK), other=0.0)
                hidden_at = hidden_TR + rows * RANK + ranks[:, None]
                hidden = tl.load(hidden_at, mask=(rows < end) & (ranks[:, None] < RANK), other=0.0)
                total = tl.dot(b.to(hidden.dtype), hidden, total, input_precision="ieee")
            total *= adapter_scale

        if scales is None:
            weights += expert * STRIDE_E
        for step in range((IN + BLOCK_I - 1) // BLOCK_I):
            ins = step * BLOCK_I + tl.arange(0, BLOCK_I)
            x = tl.load(x_TI + rows * IN + ins[:, None], mask=(rows < end) & (ins[:, None] < IN), other=0.0)
            if scales is None:
                inside = (outs < OUT) & (ins[None, :] < IN)
                weight = tl.load(weights + outs * STRIDE_O + ins[None, :] * STRIDE_I, mask=inside, other=0.0)
            elif STRIDE_I == 0:
                weight = _load_packed_tile(
                    weights,
                    scales,
                    levels,
                    expert,
                    first_out,
                    step * (BLOCK_I // 32),
                    OUT,
                    STRIDE_O,
                    SCALE_ROWS,
                    SCALE_RUNS,
                    BLOCK_O,
                    BLOCK_I,
                    x.dtype,
                )
            else:
                stored = _load_packed_tile(
                    weights,
                    scales,
                    levels,
                    expert,
                    step * BLOCK_I,
                    first_out // 32,
                    IN,
                    STRIDE_I,
                    SCALE_ROWS,
                    SCALE_RUNS,
                    BLOCK_I,
                    BLOCK_O,
                    x.dtype,
                )
                weight = tl.trans(stored)
            total = tl.dot(weight, x, total, input_precision="ieee")
        tl.store(y_TO + rows * OUT + outs, total.to(y_TO.dtype.element_ty), mask=(rows < end) & (outs < OUT))
