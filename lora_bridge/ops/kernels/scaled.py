"""Decoding NF4 and FP8 weights, a tile at a time. quant/scaled.py describes the formats.

A run is 32 values that follow each other in a row. A block's width is a whole number of runs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_bridge.ops.kernels import launching_on

_TILE_ROWS = 32
_TILE_COLUMNS = 128


def unpack(
    codes_EC: Tensor,
    scales: Tensor,
    levels: Tensor | None,
    matrix_shape: torch.Size,
    block: tuple[int, int],
    dtype: torch.dtype,
) -> Tensor:
    """Returns the experts' [E, O, I] values. `levels` is the table of 4-bit codes, or None for FP8."""
    rows, columns = matrix_shape
    values_EOI = codes_EC.new_empty(len(codes_EC), rows, columns, dtype=dtype)
    with launching_on(values_EOI):
        unpack_kernel[(triton.cdiv(columns, _TILE_COLUMNS), triton.cdiv(rows, _TILE_ROWS), len(codes_EC))](
            codes_EC,
            scales,
            levels,
            values_EOI,
            NUM_ROWS=rows,
            RUNS_PER_ROW=columns // 32,
            SCALE_ROWS=block[0],
            SCALE_RUNS=block[1] // 32,
            TILE_ROWS=_TILE_ROWS,
            TILE_COLUMNS=_TILE_COLUMNS,
        )
    return values_EOI


@triton.jit
def _select_level(levels, codes, BIT: tl.constexpr):
    """Picks from 2 * BIT levels by the low bits of `codes`, with a tree of selects.

    A load for each value would be shorter, but Triton stages such loads in shared memory, and overflows it.
    """
    if BIT == 1:
        low, high = tl.load(levels), tl.load(levels + 1)
    else:
        low, high = _select_level(levels, codes, BIT // 2), _select_level(levels + BIT, codes, BIT // 2)
    return tl.where((codes & BIT) != 0, high, low)


@triton.jit
def load_scaled_tile(
    codes,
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
):
    """Decodes a tile of one expert's matrix to fp32. Outside the matrix the scales, and so the values, are zero."""
    run_bytes: tl.constexpr = 32 if levels is None else 16
    row_bytes: tl.constexpr = RUNS_PER_ROW * run_bytes
    scales_per_row: tl.constexpr = RUNS_PER_ROW // SCALE_RUNS
    codes += expert.to(tl.int64) * (NUM_ROWS * row_bytes)
    scales += expert.to(tl.int64) * (NUM_ROWS // SCALE_ROWS * scales_per_row)

    rows = (first_row + tl.arange(0, TILE_ROWS))[:, None]
    columns = (first_run * run_bytes + tl.arange(0, TILE_COLUMNS // 32 * run_bytes))[None, :]
    stored = tl.load(codes + rows * row_bytes + columns, mask=(rows < NUM_ROWS) & (columns < row_bytes), other=0)
    stored = stored.to(tl.int32)
    if levels is None:
        # Cards before Ada have no E4M3 type. Moved to their places in an fp16, its bits read as the value over 256.
        bits = ((stored & 0x80) << 8) | ((stored & 0x7F) << 7)
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        values = _select_level(levels, tl.interleave(stored >> 4, stored), 8)

    runs = (first_run + tl.arange(0, TILE_COLUMNS // 32))[None, :]
    scales_at = scales + rows // SCALE_ROWS * scales_per_row + runs // SCALE_RUNS
    run_scales = tl.load(scales_at, mask=(rows < NUM_ROWS) & (runs < RUNS_PER_ROW), other=0.0)
    run_scales = tl.broadcast_to(run_scales[:, :, None], (TILE_ROWS, TILE_COLUMNS // 32, 32))
    return values * tl.reshape(run_scales, (TILE_ROWS, TILE_COLUMNS))


@triton.jit
def unpack_kernel(
    codes,
    scales,
    levels,
    values_EOI,
    NUM_ROWS: tl.constexpr,
    RUNS_PER_ROW: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_RUNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    first_column = tl.program_id(0) * TILE_COLUMNS
    first_row = tl.program_id(1) * TILE_ROWS
    expert = tl.program_id(2)
    tile = load_scaled_tile(
        codes,
        scales,
        levels,
        expert,
        first_row,
        first_column // 32,
        NUM_ROWS,
        RUNS_PER_ROW,
        SCALE_ROWS,
        SCALE_RUNS,
        TILE_ROWS,
        TILE_COLUMNS,
    )
    rows = (first_row + tl.arange(0, TILE_ROWS))[:, None]
    columns = (first_column + tl.arange(0, TILE_COLUMNS))[None, :]
    values_at = values_EOI + (expert.to(tl.int64) * NUM_ROWS + rows) * (RUNS_PER_ROW * 32) + columns
    tl.store(values_at, tile.to(values_EOI.dtype.element_ty), mask=(rows < NUM_ROWS) & (columns < RUNS_PER_ROW * 32))
