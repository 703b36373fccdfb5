"""The grouped GEMM: each expert's rows times that expert's matrix.

Shapes: T routed tokens, sorted by expert; E experts; I input features; O output features; R rank.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Grouped kernels want rows that start on 16-byte boundaries: 8 elements of bf16.
ALIGNMENT = 8


class TokenGroups:
    """Where each expert's rows end. `offsets_E` is int32 and lives on the tokens' device."""

    def __init__(self, offsets_E: Tensor) -> None:
        self.offsets_E = offsets_E

    @classmethod
    def from_counts(cls, counts: Sequence[int] | Tensor, device: torch.device) -> "TokenGroups":
        if isinstance(counts, Tensor):
            return cls(counts.cumsum(0, dtype=torch.int32).to(device, non_blocking=True))
        groups = cls(torch.tensor(list(accumulate(counts)), dtype=torch.int32).to(device, non_blocking=True))
        groups.counts = list(counts)
        return groups

    @cached_property
    def counts(self) -> list[int]:
        """Rows per expert. Reading them waits for the device, unless they came from the host."""
        return [end - start for start, end in pairwise([0, *self.offsets_E.tolist()])]


class LowRank(NamedTuple):
    """An adapter's term, `scale * hidden @ b.T`, for a base GEMM to add. `b_EOR` has one expert if B is shared."""

    hidden_TR: Tensor
    b_EOR: Tensor
    scale: float


# (x_TI, weight_EOI, groups) -> y_TO, differentiable in both tensors. Idle experts get zero gradients.
GroupedGemm = Callable[[Tensor, Tensor, TokenGroups], Tensor]


class FusedGemm(ABC):
    """A `GroupedGemm` that can also cast an fp32 weight as it reads it, and add its result to another tensor."""

    @abstractmethod
    def __call__(
        self, x_TI: Tensor, weight_EOI: Tensor, groups: TokenGroups, add_TO: Tensor | None = None
    ) -> Tensor: ...


def multiply_add(
    gemm: GroupedGemm, x_TI: Tensor, weight_EOI: Tensor, groups: TokenGroups, add_TO: Tensor | None
) -> Tensor:
    """Runs `gemm` in the dtype of `x_TI`, and adds `add_TO` if there is one."""
    if isinstance(gemm, FusedGemm):
        return gemm(x_TI, weight_EOI, groups, add_TO)
    y_TO = gemm(x_TI, weight_EOI.to(x_TI.dtype), groups)
    if add_TO is None:
        return y_TO
    return y_TO.add_(add_TO) if gemm is torch_gemm else add_TO + y_TO  # a vendor's result may be in use


def loop_gemm(x_TI: Tensor, weight_EOI: Tensor, groups: TokenGroups) -> Tensor:
    """One plain matmul per expert. This is the oracle for every other backend, and the last resort."""
    parts = x_TI.split(groups.counts)
    return torch.cat([rows @ weight.T for rows, weight in zip(parts, weight_EOI.unbind(), strict=True)])


def torch_gemm(x_TI: Tensor, weight_EOI: Tensor, groups: TokenGroups) -> Tensor:
    """Runs the grouped GEMM with torch's `grouped_mm`, zero-padding the sizes that are not aligned for it."""
    if not len(x_TI):
        return x_TI @ weight_EOI[0].T  # grouped_mm refuses no rows; this still gives the weight a zero gradient
    _, out_features, in_features = weight_EOI.shape
    extra_in, extra_out = -in_features % ALIGNMENT, -out_features % ALIGNMENT
    if extra_in or extra_out:
        padded_weight = F.pad(weight_EOI, (0, extra_in, 0, extra_out))
        return torch_gemm(F.pad(x_TI, (0, extra_in)) if extra_in else x_TI, padded_weight, groups)[:, :out_features]
    return _GroupedMatmul.apply(x_TI.contiguous(), weight_EOI, groups.offsets_E)


class _GroupedMatmul(torch.autograd.Function):
    """Runs `grouped_mm` with our own backward, since torch's fails on a gradient that is a broadcast or a slice."""

    @staticmethod
    def forward(ctx: Any, x_TI: Tensor, weight_EOI: Tensor, offsets_E: Tensor) -> Tensor:
        ctx.save_for_backward(x_TI if weight_EOI.requires_grad else None, weight_EOI, offsets_E)
        return F.grouped_mm(x_TI, weight_EOI.mT, offs=offsets_E)

    @staticmethod
    def backward(ctx: Any, grad_TO: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x_TI, weight_EOI, offsets_E = ctx.saved_tensors
        grad_TO = grad_TO.contiguous()
        needs_x, needs_weight, _ = ctx.needs_input_grad
        grad_TI = F.grouped_mm(grad_TO, weight_EOI, offs=offsets_E) if needs_x else None
        grad_EOI = F.grouped_mm(grad_TO.T, x_TI, offs=offsets_E) if needs_weight else None
        return grad_TI, grad_EOI, None
