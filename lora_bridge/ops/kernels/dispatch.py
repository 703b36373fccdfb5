"""Sorting tokens by expert, and summing their rows back, each in one launch. Neither has a backward pass.

Shapes: N tokens; K experts per token; T = N * K rows; E experts; H hidden.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_bridge.ops.kernels import block_size, launching_on

_BLOCK = 1024


def sort_by_expert(chosen_NK: Tensor, gates_NK: Tensor, num_experts: int) -> tuple[Tensor, ...]:
    """Sorts the (token, expert) pairs into rows by expert, stably.

    Returns the experts' offsets; each row's expert, token and gate; and each token's rows.
    """
    num_rows = chosen_NK.numel()
    offsets_E = chosen_NK.new_empty(num_experts, dtype=torch.int32)
    expert_T, token_T = (chosen_NK.new_empty(num_rows) for _ in range(2))
    outputs = (offsets_E, expert_T, token_T, gates_NK.new_empty(num_rows), chosen_NK.new_empty(chosen_NK.shape))
    with launching_on(chosen_NK):
        sort_kernel[(num_experts,)](
            chosen_NK.contiguous(), gates_NK.contiguous(), *outputs, num_rows, TOP_K=chosen_NK.shape[1], BLOCK=_BLOCK
        )
    return outputs


def combine(rows_TH: Tensor, row_NK: Tensor, expert_T: Tensor, gates_T: Tensor, bias_EH: Tensor | None) -> Tensor:
    """Sums each token's rows, and its experts' biases weighted by their gates."""
    num_tokens, top_k = row_NK.shape
    width = rows_TH.shape[1]
    output_NH = rows_TH.new_empty(num_tokens, width)
    block = block_size(width, _BLOCK)
    bias_EH = None if bias_EH is None else bias_EH.contiguous()
    with launching_on(rows_TH):
        combine_kernel[(num_tokens, triton.cdiv(width, block))](
            rows_TH.contiguous(), row_NK, expert_T, gates_T, bias_EH, output_NH, TOP_K=top_k, WIDTH=width, BLOCK=block
        )
    return output_NH


@triton.jit(do_not_specialize=["num_rows"])
def sort_kernel(
    chosen_NK,
    gates_NK,
    offsets_E,
    expert_T,
    token_T,
    gates_T,
    row_NK,
    num_rows,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A counting sort, in which each program places one expert's rows."""
    expert = tl.program_id(0)
    next_row = 0
    for start in range(0, num_rows, BLOCK):
        choices = start + tl.arange(0, BLOCK)
        chosen = tl.load(chosen_NK + choices, mask=choices < num_rows, other=0)
        next_row += tl.sum(((chosen < expert) & (choices < num_rows)).to(tl.int32), 0)
    for start in range(0, num_rows, BLOCK):
        choices = start + tl.arange(0, BLOCK)
        chosen = tl.load(chosen_NK + choices, mask=choices < num_rows, other=-1)
        is_mine = chosen == expert
        rows = next_row + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(row_NK + choices, rows, mask=is_mine)
        tl.store(expert_T + rows, chosen, mask=is_mine)
        tl.store(token_T + rows, choices // TOP_K, mask=is_mine)
        tl.store(gates_T + rows, tl.load(gates_NK + choices, mask=is_mine), mask=is_mine)
        next_row += tl.sum(is_mine.to(tl.int32), 0)
    tl.store(offsets_E + expert, next_row)


@triton.jit
def combine_kernel(
    rows_TH,
    row_NK,
    expert_T,
    gates_T,
    bias_EH,
    output_NH,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(row_NK + token * TOP_K + choice)
        total += tl.load(rows_TH + row * WIDTH + features, mask=features < WIDTH, other=0.0).to(tl.float32)
        if bias_EH is not None:
            bias = tl.load(bias_EH + tl.load(expert_T + row) * WIDTH + features, mask=features < WIDTH, other=0.0)
            total += tl.load(gates_T + row).to(tl.float32) * bias.to(tl.float32)
    tl.store(output_NH + token * WIDTH + features, total.to(output_NH.dtype.element_ty), mask=features < WIDTH)
