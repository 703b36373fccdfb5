"""The grouped product: each run of rows times its own expert's matrix.

Shapes: T routed tokens, sorted by expert; E experts; I input features; O output features.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor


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


# (x_TI, weight_EOI, groups) -> y_TO, differentiable in both tensors. Idle experts get zero gradients.
GroupedProduct = Callable[[Tensor, Tensor, TokenGroups], Tensor]


def loop_product(x_TI: Tensor, weight_EOI: Tensor, groups: TokenGroups) -> Tensor:
    """One plain product per expert: the oracle for every other backend, and the last resort."""
    runs = x_TI.split(groups.counts)
    return torch.cat([run @ weight.T for run, weight in zip(runs, weight_EOI.unbind(), strict=True)])
