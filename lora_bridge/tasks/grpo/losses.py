"""GRPO's advantages, and its clipped policy-gradient loss in five forms, as a sum of one term per completion.

Shapes: T a completion's tokens.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lora_bridge.recipe.schema import GrpoSection, LossForm, Recipe

# (low, high), as in each form's paper. CISPO's has no lower bound, and ScaleRL's upper bound of 5.
_CLIPS = {"grpo": (0.2, 0.2), "dapo": (0.2, 0.28), "dr_grpo": (0.2, 0.2), "gspo": (3e-4, 4e-4), "cispo": (1.0, 4.0)}
# Keeps exp() finite, however far two policies are apart at one token.
_MAX_LOG_RATIO = 20.0
# Keeps rewards that barely differ from being stretched to a whole standard deviation.
_DEVIATION_FLOOR = 1e-4


def group_advantages(rewards: Sequence[float | None], *, scaled: bool) -> list[float]:
    """Returns how much better each answer is than its group's mean. One without a reward gets 0, and is left out."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    # `statistics` computes with exact fractions, so a reward that equals the mean gets exactly 0.
    mean = statistics.mean(known)
    scale = statistics.stdev(known) + _DEVIATION_FLOOR if scaled else 1.0
    return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]


def overlong_penalty(num_tokens: int, recipe: Recipe) -> float:
    """Returns DAPO's penalty, which grows evenly from 0 over the last `grpo.overlong_tokens` before the limit."""
    span = recipe.grpo.overlong_tokens
    if not span:
        return 0.0
    return recipe.grpo.overlong_penalty * max(0, num_tokens - (recipe.rollout.most_tokens - span)) / span


@dataclass(frozen=True)
class LossInputs:
    """What the loss needs to know of one completion, besides its log-probabilities under the present adapter.

    The tensors are log-probabilities too: the sampler's, the trainer's before the step's first update, and the KL
    reference's. `old_T` is None where the present adapter is still the old one.
    """

    advantage: float
    sampler_T: Tensor
    old_T: Tensor | None = None
    reference_T: Tensor | None = None


@dataclass(frozen=True)
class Objective:
    """Computes GRPO's per-token loss and its normalisation, in the variant that `grpo.loss` names."""

    form: LossForm
    clip_low: float
    clip_high: float
    kl_coef: float
    importance_cap: float | None
    max_new_tokens: int
    mask_gap_above: float | None = None

    @classmethod
    def from_recipe(cls, grpo: GrpoSection, max_new_tokens: int) -> "Objective":
        low, high = _CLIPS[grpo.loss]
        clips = (grpo.clip_low or low, grpo.clip_high or high)
        return cls(grpo.loss, *clips, grpo.kl_coef, grpo.importance_cap, max_new_tokens, grpo.mask_gap_above)

    @property
    def scales_advantages(self) -> bool:
        return self.form != "dr_grpo"

    def divisors(self, lengths: Sequence[int]) -> list[int]:
        """Returns what each completion's summed token losses are divided by, given all those of an update."""
        if self.form in ("dapo", "cispo"):
            return [sum(lengths)] * len(lengths)
        if self.form == "dr_grpo":
            return [len(lengths) * self.max_new_tokens] * len(lengths)
        return [len(lengths) * length for length in lengths]

    def is_gap_too_large(self, old_T: Tensor, sampler_T: Tensor) -> Tensor:
        """Says whether a completion's mean gap between the trainer's and the sampler's log-probabilities masks it."""
        return (old_T - sampler_T).abs().mean() > (self.mask_gap_above or math.inf)

    def token_losses(self, logprobs_T: Tensor, inputs: LossInputs) -> tuple[Tensor, Tensor]:
        """Returns each token's loss, and whether clipping has changed its gradient."""
        old_T = logprobs_T.detach() if inputs.old_T is None else inputs.old_T.to(logprobs_T.device)
        log_ratio_T = logprobs_T - old_T
        if self.form == "gspo":
            log_ratio_T = log_ratio_T.mean().expand_as(old_T)
        ratio_T = log_ratio_T.clamp(max=_MAX_LOG_RATIO).exp()
        is_clipped_T = ratio_T > 1 + self.clip_high if inputs.advantage > 0 else ratio_T < 1 - self.clip_low
        held_T = ratio_T.detach().clamp(1 - self.clip_low, 1 + self.clip_high)
        if self.form == "cispo":  # It clips the weight of a token's gradient, and so never drops a token.
            losses_T = -inputs.advantage * held_T * logprobs_T
        else:
            losses_T = -inputs.advantage * torch.where(is_clipped_T, held_T, ratio_T)
        if self.mask_gap_above is not None:
            losses_T = losses_T * ~self.is_gap_too_large(old_T, inputs.sampler_T.to(old_T.device))
        if self.importance_cap is not None:
            losses_T = losses_T * (old_T - inputs.sampler_T.to(old_T.device)).exp().clamp(max=self.importance_cap)
        if self.kl_coef:
            assert inputs.reference_T is not None
            losses_T = losses_T + self.kl_coef * kl_estimate(logprobs_T, inputs.reference_T.to(old_T.device))
        return losses_T, is_clipped_T & (inputs.advantage != 0)


def kl_estimate(logprobs_T: Tensor, reference_T: Tensor) -> Tensor:
    """Returns Schulman's k3 estimate of KL(policy || reference) at each sampled token. It is never negative."""
    log_ratio_T = (reference_T - logprobs_T).clamp(max=_MAX_LOG_RATIO)
    return log_ratio_T.expm1() - log_ratio_T
