"""The unsharded, Hugging Face-named value of an adapter: what files, checkpoints, rollouts and hosts exchange."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from lora_bridge.adapters.layout import Factor
from lora_bridge.errors import UserError
from lora_bridge.spec import FactorPlan, Projection

_ROWS_AT_ONCE = 4096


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
    # The copy of the base's weight that PEFT saves beside an adapter of the embeddings or the head.
    saved_base: Tensor | None = None

    def factor(self, factor: Factor) -> Tensor:
        return self.a if factor == "a" else self.b

    def check_base(self, weight: Tensor, first_token: int = 0) -> None:
        """Refuses a base `weight`, or its rows from `first_token` on, unless the adapter was saved with the same.

        People often give unused tokens new rows before they train. PEFT would load those, and we never write a base.
        """
        if self.saved_base is None:
            return
        saved = self.saved_base[first_token : first_token + len(weight)]
        for ours, theirs in zip(weight[: len(saved)].split(_ROWS_AT_ONCE), saved.split(_ROWS_AT_ONCE), strict=True):
            # The two may differ by a cast to 16 bits.
            if not torch.allclose(ours.detach().cpu().float(), theirs.float(), rtol=2**-7, atol=1e-6):
                raise UserError(
                    f"The adapter was saved with other weights in {self.projection.name} than this base model has. "
                    "Use the base that it was trained on, or merge it with PEFT's merge_and_unload."
                )

    def per_expert(self, factor: Factor) -> Tensor:
        """Returns a factor of an expert projection with one entry per expert, shared or not."""
        return self.factor(factor).expand(self.projection.num_experts, -1, -1)


AdapterWeights = dict[str, Factors]


def initial_factors(projection: Projection, plan: FactorPlan, seed: int) -> Factors:
    """Returns A uniform within 1/sqrt(fan-in) and B zero. They depend only on the seed and the projection's name.

    The embeddings start the other way round, as in PEFT, with A zero and B normal. A has a column for each token, so
    each token's update is then learnt on its own from the first step.
    """

    def experts(shared: bool) -> tuple[int, ...]:
        return (1 if shared else projection.num_experts,) if projection.num_experts else ()

    digest = hashlib.sha256(f"{seed}:{projection.name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
    bound = projection.in_features**-0.5
    a = torch.empty(*experts(plan.shared_a), plan.rank, projection.in_features, dtype=torch.float32, device="cpu")
    b = a.new_zeros(*experts(plan.shared_b), projection.out_features, plan.rank)
    if projection.role == "embeddings":
        return Factors(projection, plan, a.zero_(), b.normal_(generator=generator))
    return Factors(projection, plan, a.uniform_(-bound, bound, generator=generator), b)
