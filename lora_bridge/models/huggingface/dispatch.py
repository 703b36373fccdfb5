"""Copying tokens to rows that are sorted by expert, and summing the rows back.

Shapes: N tokens; K experts per token; T rows, which is N * K plus any spare ones; E experts; H hidden.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_bridge.adapters.grouped import TokenGroups
from lora_bridge.adapters.precision import matmul_dtype


@dataclass(frozen=True)
class Dispatch:
    """A spare row copies the first token, has a gate of zero, and is left out of every sum."""

    groups: TokenGroups
    expert_T: Tensor
    token_T: Tensor
    row_NK: Tensor

    @classmethod
    def of(cls, chosen_NK: Tensor, num_experts: int, dtype: torch.dtype) -> "Dispatch":
        device = chosen_NK.device
        expert_T, order_T = chosen_NK.flatten().sort(stable=True)
        every_expert_E = torch.arange(num_experts, device=device, dtype=expert_T.dtype)
        groups = TokenGroups(torch.searchsorted(expert_T, every_expert_E, right=True, out_int32=True))
        rows, token_T = torch.arange(len(order_T), device=device), order_T // chosen_NK.shape[1]
        if device.type == "cpu" and matmul_dtype(device, dtype).itemsize == 2:
            counts = [_usual_count(count) for count in groups.counts]
            spare_E = torch.tensor(counts) - torch.tensor(groups.counts)
            rows += (spare_E.cumsum(0) - spare_E)[expert_T]
            groups = TokenGroups.from_counts(counts, device)
            expert_T = every_expert_E.repeat_interleave(torch.tensor(counts))
            token_T = token_T.new_zeros(len(expert_T)).index_copy_(0, rows, token_T)
        row_NK = torch.empty_like(order_T).scatter_(0, order_T, rows).view(chosen_NK.shape)
        return cls(groups, expert_T, token_T, row_NK)

    def spread(self, hidden_NH: Tensor) -> Tensor:
        return _Spread.apply(hidden_NH, self.token_T, self.row_NK)

    def spread_gates(self, gates_NK: Tensor) -> Tensor:
        return gates_NK.new_zeros(len(self.token_T)).scatter(0, self.row_NK.flatten(), gates_NK.flatten())

    def combine(self, rows_TH: Tensor) -> Tensor:
        return _Combine.apply(rows_TH, self.token_T, self.row_NK)


def _usual_count(count: int) -> int:
    """Rounds up to one of eight sizes an octave.

    For 16-bit products on a CPU, oneDNN compiles a kernel for each shape and keeps the last 1,024. Compiling takes ten
    times as long as an adapter's product, and with exact counts nearly every product of a model would pay it.
    """
    step = max(4, 2 ** (count.bit_length() - 4))
    return -(-count // step) * step


def _sum_rows(rows_TH: Tensor, row_NK: Tensor) -> Tensor:
    return F.embedding_bag(row_NK, rows_TH, mode="sum")


class _Spread(torch.autograd.Function):
    """Copies each token to its K rows. Backward gathers, where autograd's own would add atomically in any order."""

    @staticmethod
    def forward(ctx: Any, hidden_NH: Tensor, token_T: Tensor, row_NK: Tensor) -> Tensor:
        ctx.save_for_backward(row_NK)
        return hidden_NH.index_select(0, token_T)

    @staticmethod
    def backward(ctx: Any, grad_TH: Tensor) -> tuple[Tensor, None, None]:
        return _sum_rows(grad_TH, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    """Sums each token's K rows: the transpose of `_Spread`."""

    @staticmethod
    def forward(ctx: Any, rows_TH: Tensor, token_T: Tensor, row_NK: Tensor) -> Tensor:
        ctx.save_for_backward(token_T)
        return _sum_rows(rows_TH, row_NK)

    @staticmethod
    def backward(ctx: Any, grad_NH: Tensor) -> tuple[Tensor, None, None]:
        return grad_NH.index_select(0, *ctx.saved_tensors), None, None
