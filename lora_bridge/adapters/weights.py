"""The unsharded, Hugging Face-named value of an adapter: what files, checkpoints, rollouts and hosts exchange."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from lora_bridge.adapters.layout import Factor
from lora_bridge.spec import FactorPlan, Projection


@dataclass(frozen=True, eq=False)
class Factors:
    """One projection's adapter, which adds `plan.scale * b @ a` to its weight.

    `a` is [rank, in] and `b` is [out, rank], with b's rows in the order of the transformers model's outputs. Experts
    have a leading axis: one entry per expert, or a single one for a shared factor.
    """

    projection: Projection
    plan: FactorPlan
    a: Tensor
    b: Tensor

    def factor(self, factor: Factor) -> Tensor:
        return self.a if factor == "a" else self.b

    def per_expert(self, factor: Factor) -> Tensor:
        """Returns a factor of an expert projection with one entry per expert, shared or not."""
        return self.factor(factor).expand(self.projection.num_experts, -1, -1)


AdapterWeights = dict[str, Factors]


def initial_factors(projection: Projection, plan: FactorPlan, seed: int) -> Factors:
    """Returns A uniform within 1/sqrt(fan-in) and B zero. A depends only on the seed and the projection's name."""

    def experts(shared: bool) -> tuple[int, ...]:
        return (1 if shared else projection.num_experts,) if projection.num_experts else ()

    digest = hashlib.sha256(f"{seed}:{projection.name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
    bound = projection.in_features**-0.5
    a = torch.empty(*experts(plan.shared_a), plan.rank, projection.in_features, dtype=torch.float32, device="cpu")
    b = a.new_zeros(*experts(plan.shared_b), projection.out_features, plan.rank)
    return Factors(projection, plan, a.uniform_(-bound, bound, generator=generator), b)
