"""How an adapter follows a sharded base layer, and the collectives that this takes.

Only the rank-wide activation and the gradients of replicated factors ever travel. The gradients are summed during
backward, before any data-parallel wrapper sees them, so a host needs to install no reduction of its own.
docs/parallelism.md has the table.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

_Collective = Callable[[Tensor, ProcessGroup], Tensor]


@dataclass(frozen=True)
class Sharding:
    """Describes how the base layer is spread over `group`, its tensor-parallel group, and over `expert_group`.

    `split` is the dimension of its weight that `group` divides. `exchange` is how activations cross that group:
    every rank holds every token (`replicated`); the side that is not split holds a slice of the tokens (`sequence`);
    or the layer communicates nothing, and its caller gathers the input or sums the output (`deferred`).
    """

    split: Literal["none", "out", "in"] = "none"
    exchange: Literal["replicated", "sequence", "deferred"] = "replicated"
    group: ProcessGroup | None = None
    expert_group: ProcessGroup | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sharding":
        return self  # process groups cannot be copied

    @property
    def same_input_group(self) -> ProcessGroup | None:
        """The ranks that are given the same input, and so need the same dropout mask."""
        return _if_several_ranks(self.group) if self.split != "in" and self.exchange != "sequence" else None

    def replica_groups(self, factor: Literal["a", "b"], shared: bool) -> list[ProcessGroup]:
        """Returns the model-parallel groups whose ranks hold the same copy of a factor."""
        is_split = self.split == ("in" if factor == "a" else "out")
        groups = (None if is_split else self.group, self.expert_group if shared else None)
        return [group for group in map(_if_several_ranks, groups) if group is not None]

    def with_summed_gradient(self, weight: Tensor, factor: Literal["a", "b"], shared: bool) -> Tensor:
        """Returns `weight`, with its gradient summed over the replicas that each see only a part of it."""
        for group in self.replica_groups(factor, shared):
            # Where every rank holds every token, the exchange below has already made the gradient whole.
            if not (group is self.group and self.exchange == "replicated"):
                weight = _Exchange.apply(weight, group, _unchanged, _all_reduce)
        return weight

    def exchange_activation(self, hidden_TR: Tensor) -> Tensor:
        """Runs on A(x) the tensor-parallel collectives that the base layer runs on its own input or output."""
        collectives = _ACTIVATION_COLLECTIVES.get((self.split, self.exchange))
        if collectives is None or _if_several_ranks(self.group) is None:
            return hidden_TR
        return _Exchange.apply(hidden_TR, self.group, *collectives)


def _if_several_ranks(group: ProcessGroup | None) -> ProcessGroup | None:
    return group if group is not None and group.size() > 1 else None


def _unchanged(x: Tensor, group: ProcessGroup) -> Tensor:
    return x.view_as(x)


def _all_reduce(x: Tensor, group: ProcessGroup) -> Tensor:
    total = x.to(torch.promote_types(x.dtype, torch.float32), memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total, group=group)
    return total.to(x.dtype)


# These two use the list forms. Newer torch deprecates the one-tensor forms' old names, and miles, which wraps its
# process groups, unwraps them under those names only.
def _all_gather(x: Tensor, group: ProcessGroup) -> Tensor:
    whole = x.new_empty(len(x) * group.size(), *x.shape[1:])
    dist.all_gather(list(whole.tensor_split(group.size())), x.contiguous(), group=group)
    return whole


def _reduce_scatter(x: Tensor, group: ProcessGroup) -> Tensor:
    terms = x.to(torch.promote_types(x.dtype, torch.float32)).contiguous().tensor_split(group.size())
    total = torch.empty_like(terms[0])
    dist.reduce_scatter(total, list(terms), group=group)
    return total.to(x.dtype)


# (split, exchange): (forward, backward)
_ACTIVATION_COLLECTIVES: dict[tuple[str, str], tuple[_Collective, _Collective]] = {
    ("out", "replicated"): (_unchanged, _all_reduce),
    ("out", "sequence"): (_all_gather, _reduce_scatter),
    ("in", "replicated"): (_all_reduce, _unchanged),
    ("in", "sequence"): (_reduce_scatter, _all_gather),
}


class _Exchange(torch.autograd.Function):
    """Runs one collective on a tensor in the forward pass, and another on its gradient in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, forward: _Collective, backward: _Collective) -> Tensor:
        ctx.group = group
        ctx.collective = backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.collective(grad, ctx.group), None, None, None
