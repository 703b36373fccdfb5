"""Copying tokens to rows that are sorted by expert, and summing the rows back.

Shapes: N tokens; K experts per token; T rows, which is N * K plus any spare ones; E experts; H hidden.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_bridge.adapters.grouped import TokenGroups
from lora_bridge.adapters.precision import matmul_dtype
from lora_bridge.adapters.self_check import compare_with_reference
from lora_bridge.ops.registry import FastPath


@dataclass(frozen=True)
class Dispatch:
    """Maps an MoE layer's tokens to rows sorted by expert, one row for each of a token's K experts, and back.

    A spare row, added as padding, copies the first token, has a gate of zero, and is left out of every sum.
    """

    groups: TokenGroups
    expert_T: Tensor
    token_T: Tensor
    gates_T: Tensor
    row_NK: Tensor
    chosen_NK: Tensor
    gates_NK: Tensor
    is_fused: bool = False

    @classmethod
    def of(cls, chosen_NK: Tensor, gates_NK: Tensor, num_experts: int, dtype: torch.dtype) -> "Dispatch":
        """Sorts the tokens for GEMMs in `dtype`. Without gradients, kernels do the sorting and the summing."""
        if not torch.is_grad_enabled() and len(chosen_NK) and DISPATCH.works(chosen_NK.device, dtype):
            return _fused_dispatch(chosen_NK, gates_NK, num_experts)
        return _plain_dispatch(chosen_NK, gates_NK, num_experts, dtype)

    def spread(self, hidden_NH: Tensor) -> Tensor:
        """Copies each token to its rows."""
        return _Spread.apply(hidden_NH, self.token_T, self.row_NK)

    def combine(self, rows_TH: Tensor, bias_EH: Tensor | None) -> Tensor:
        """Sums each token's rows, and its experts' biases weighted by their gates."""
        if self.is_fused:
            from lora_bridge.ops.kernels.dispatch import combine

            return combine(rows_TH, self.row_NK, self.expert_T, self.gates_T, bias_EH)
        output_NH = _Combine.apply(rows_TH, self.token_T, self.row_NK)
        if bias_EH is None:
            return output_NH
        gates_NE = output_NH.new_zeros(len(output_NH), len(bias_EH))
        gates_NE = gates_NE.scatter_add(1, self.chosen_NK, self.gates_NK.to(gates_NE.dtype))
        return torch.addmm(output_NH, gates_NE, bias_EH.to(gates_NE.dtype))


def _fused_dispatch(chosen_NK: Tensor, gates_NK: Tensor, num_experts: int) -> Dispatch:
    from lora_bridge.ops.kernels.dispatch import sort_by_expert

    offsets_E, expert_T, token_T, gates_T, row_NK = sort_by_expert(chosen_NK, gates_NK, num_experts)
    return Dispatch(TokenGroups(offsets_E), expert_T, token_T, gates_T, row_NK, chosen_NK, gates_NK, is_fused=True)


def _plain_dispatch(chosen_NK: Tensor, gates_NK: Tensor, num_experts: int, dtype: torch.dtype) -> Dispatch:
    device = chosen_NK.device
    expert_T, order_T = chosen_NK.flatten().sort(stable=True)
    every_expert_E = torch.arange(num_experts, device=device, dtype=expert_T.dtype)
    groups = TokenGroups(torch.searchsorted(expert_T, every_expert_E, right=True, out_int32=True))
    rows = torch.arange(len(order_T), device=device)
    token_T = order_T // chosen_NK.shape[1]
    if device.type == "cpu" and matmul_dtype(device, dtype).itemsize == 2:
        counts = [_usual_count(count) for count in groups.counts]
        spare_E = torch.tensor(counts) - torch.tensor(groups.counts)
        rows += (spare_E.cumsum(0) - spare_E)[expert_T]
        groups = TokenGroups.from_counts(counts, device)
        expert_T = every_expert_E.repeat_interleave(torch.tensor(counts))
        token_T = token_T.new_zeros(len(expert_T)).index_copy_(0, rows, token_T)
    row_NK = torch.empty_like(order_T).scatter_(0, order_T, rows).view(chosen_NK.shape)
    gates_T = gates_NK.new_zeros(len(token_T)).scatter(0, row_NK.flatten(), gates_NK.flatten())
    return Dispatch(groups, expert_T, token_T, gates_T, row_NK, chosen_NK, gates_NK)


def _usual_count(count: int) -> int:
    """Rounds an expert's row count up, to one of at most eight sizes between a power of two and the next.

    For 16-bit matmuls on a CPU, oneDNN compiles a kernel for each shape and keeps the last 1,024. Compiling takes ten
    times as long as an adapter's matmul, and with exact counts nearly every matmul of a model would pay it.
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


def _check_kernels(device: torch.device, dtype: torch.dtype) -> None:
    def run(sort: Callable[..., Dispatch], draw: Callable[..., Tensor]) -> Tensor:
        gates_NK, chosen_NK = draw(7, 5).detach().topk(3)
        dispatch = sort(chosen_NK, gates_NK.to(dtype), 6)  # the last expert is idle
        hidden_NH, bias_EH = (draw(rows, 40).detach().to(dtype) for rows in (7, 6))
        rows_TH = dispatch.spread(hidden_NH) * (dispatch.gates_T * dispatch.expert_T)[:, None]
        return torch.cat([dispatch.combine(rows_TH, bias_EH).flatten(), dispatch.groups.offsets_E])

    plain = partial(_plain_dispatch, dtype=torch.float32)
    compare_with_reference(partial(run, _fused_dispatch), partial(run, plain), device, dtype)


DISPATCH = FastPath("expert dispatch", _check_kernels)
