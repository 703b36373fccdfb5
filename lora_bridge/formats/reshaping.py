"""Rearranges an adapter's factors without changing its update: to another rank and scale, row order, or per expert.

Shapes: E experts, R rank, I input features, O output features, F expert width.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights, Factors
from lora_bridge.errors import UserError
from lora_bridge.families import Family
from lora_bridge.formats.names import parent_of, per_expert_name


def common_rank_and_alpha(weights: AdapterWeights, rank: int | None, alpha: float | None) -> tuple[int, float]:
    """Chooses one rank and one alpha for all of `weights`, where the caller has not given them.

    The rank is the largest in use. The alpha keeps the most common scale, so that most factors need no rescaling.
    """
    widest = max(weights, key=lambda name: weights[name].plan.rank)
    if rank is None:
        rank = weights[widest].plan.rank
    if rank < weights[widest].plan.rank:
        raise UserError(f"The adapter has rank {weights[widest].plan.rank} at {widest}: raise the rank from {rank}.")
    if alpha is None:
        scales = Counter(factors.plan.scale for factors in weights.values())
        alpha = alpha_for(scales.most_common(1)[0][0], rank)
    return rank, alpha


def alpha_for(scale: float, rank: int) -> int | float:
    """Returns the alpha that gives `scale` at `rank`, as an integer if only rounding keeps it from being one."""
    alpha = scale * rank
    return round(alpha) if abs(alpha - round(alpha)) < 1e-12 * alpha else alpha


def resized(factors: Factors, rank: int, scale: float) -> Factors:
    """Returns the same update at `rank` and `scale`, by padding both factors with zeros and rescaling B."""
    ratio = factors.plan.scale / scale
    a = factors.a
    b = factors.b if ratio == 1 else factors.b * ratio
    if padding := rank - factors.plan.rank:
        a = F.pad(a, (0, 0, 0, padding))
        b = F.pad(b, (0, padding))
    return Factors(factors.projection, replace(factors.plan, rank=rank, scale=scale), a, b)


def split_gate_up(b: Tensor, *, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Splits a fused B, [..., 2F, R], into the gate's and the up projection's, each [..., F, R]."""
    gate, up = b.unflatten(-2, (-1, 2)).unbind(-2) if interleaved else b.chunk(2, -2)
    return gate, up


def join_gate_up(gate: Tensor, up: Tensor, *, interleaved: bool) -> Tensor:
    """Joins the gate's and the up projection's B, each [..., F, R], into a fused one, [..., 2F, R]."""
    return torch.stack((gate, up), -2 if interleaved else -3).flatten(-3, -2)


def split_per_expert(factors: Factors, family: Family) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields the module name, A and B of each expert's own matrices. Gate and up get the same A and half of B each."""
    names = family.per_expert_names
    assert names is not None, "this family's experts are only ever fused"
    b_EOR = factors.per_expert("b")
    if factors.projection.leaf == "gate_up_proj":
        gate_EFR, up_EFR = split_gate_up(b_EOR, interleaved=family.interleaves_gate_up)
        parts = {names.gate: gate_EFR, names.up: up_EFR}
    else:
        parts = {names.down if factors.projection.leaf == "down_proj" else names.up: b_EOR}
    block = parent_of(per_expert_name(factors.projection, family))
    for expert, a_RI in enumerate(factors.per_expert("a")):
        for leaf, part_EOR in parts.items():
            yield f"{block}.{expert}.{leaf}", a_RI, part_EOR[expert]
