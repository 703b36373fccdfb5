"""Turns graded groups of completions into optimizer updates and their metrics, on any engine."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from lora_bridge.console import log
from lora_bridge.data.sample import Sample
from lora_bridge.engines.base import Engine
from lora_bridge.engines.protocol import DEFAULT_ADAPTER, Metrics, Scoring, TokenScores
from lora_bridge.recipe.schema import Recipe
from lora_bridge.tasks.grpo.losses import LossInputs, Objective, kl_estimate


@dataclass(frozen=True, eq=False)
class Episode:
    """Holds one completion to learn from. `sample` is the prompt and the completion, with the latter supervised.

    A masked episode counts nowhere in the loss.
    """

    sample: Sample
    sampler_logprobs: Tensor
    advantage: float
    is_masked: bool = False


Groups = Sequence[Sequence[Episode]]
_Scores = dict[Episode, TokenScores]


@dataclass(frozen=True)
class _Update:
    """The outcome of one optimizer update."""

    loss: float
    grad_norm: float
    num_clipped: float
    num_tokens: int
    scores: _Scores


class Learner:
    """Trains the engine's default adapter. KL is measured against the adapter `reference`, or else the base model.

    `sampler` is the adapter that the episodes came from, if that is an earlier version of the one in training.
    """

    def __init__(
        self, recipe: Recipe, engine: Engine, reference: str | None = None, sampler: str | None = None
    ) -> None:
        self.sampler = sampler
        self.engine = engine
        self.reference = reference
        self.settings = recipe.grpo
        self.objective = Objective.from_recipe(recipe.grpo, recipe.rollout.most_tokens)
        self.temperature = recipe.rollout.temperature
        # With one update and no dropout, that update's own forward pass is the old policy.
        self.needs_old_pass = recipe.grpo.updates_per_rollout > 1 or recipe.lora.dropout > 0

    def learn(self, groups: Groups, lr: float) -> dict[str, float]:
        """Makes all the updates of one step, and returns the step's metrics."""
        episodes = [episode for group in groups for episode in group]
        trained = [episode for episode in episodes if self._has_gradient(episode)]
        # Metrics that the loss does not need are estimated from one completion of each group.
        measured = episodes if self.objective.kl_coef else [group[0] for group in groups]
        references = self._score(measured, self.reference)
        untrained = [episode for episode in measured if not self._has_gradient(episode)]
        old = self._score([*trained, *untrained] if self.needs_old_pass else untrained)

        updates: list[_Update] = []
        for mini_batch in self._mini_batches(groups):
            update = self._update(mini_batch, old, references, lr)
            if math.isfinite(update.grad_norm):
                updates.append(update)
                continue
            # The loop takes a norm that is not finite to mean that the whole step changed nothing.
            if any(earlier.scores for earlier in updates):
                log(f"warning: The gradient of update {len(updates) + 1} is not finite. The step ends before it.")
            else:
                updates.append(update)
            break
        scores = updates[0].scores | old
        # A stale sampler is compared with its own version, so that the gap still shows a fault and not the learning.
        compared = self._score([group[0] for group in groups], self.sampler) if self.sampler else scores
        metrics = {
            "loss": fmean(update.loss for update in updates),
            "grad_norm": fmean(update.grad_norm for update in updates),
            "tokens": sum(episode.sample.num_supervised for episode in episodes if not episode.is_masked),
            "kl": _token_mean(kl_estimate(scores[e].logprobs, references[e].logprobs) for e in measured),
            "entropy": _token_mean(scores[episode].entropy for episode in measured),
            "clip_fraction": sum(u.num_clipped for u in updates) / max(1, sum(u.num_tokens for u in updates)),
            "logprob_gap": _token_mean((score.logprobs - e.sampler_logprobs).abs() for e, score in compared.items()),
        }
        if self.objective.mask_gap_above is not None:
            gaps = (self.objective.is_gap_too_large(score.logprobs, e.sampler_logprobs) for e, score in scores.items())
            metrics["masked_by_gap"] = fmean(map(float, gaps))
        return metrics

    def _has_gradient(self, episode: Episode) -> bool:
        return not episode.is_masked and bool(episode.advantage or self.objective.kl_coef)

    def _mini_batches(self, groups: Groups) -> list[list[Episode]]:
        """Returns the unmasked episodes of each update. A group is never split."""
        parts = np.array_split(np.arange(len(groups)), self.settings.num_mini_batches)
        batches = [[e for index in part.tolist() for e in groups[index] if not e.is_masked] for part in parts]
        return batches * (self.settings.updates_per_rollout // len(batches))

    def _update(self, episodes: list[Episode], old: _Scores, references: _Scores, lr: float) -> _Update:
        lengths = [episode.sample.num_supervised for episode in episodes]
        divisors = dict(zip(episodes, self.objective.divisors(lengths), strict=True))
        duplicates = _group_duplicates(filter(self._has_gradient, episodes))
        if not duplicates:
            return _Update(0.0, 0.0, 0, sum(lengths), {})

        def token_losses(episode: Episode, logprobs: Tensor) -> tuple[Tensor, Tensor]:
            known = (scores[episode].logprobs if episode in scores else None for scores in (old, references))
            inputs = LossInputs(episode.advantage, episode.sampler_logprobs, *known)
            losses, is_clipped = self.objective.token_losses(logprobs, inputs)
            return losses / divisors[episode], is_clipped

        def loss(index: int, logprobs: Tensor) -> tuple[Tensor, Metrics]:
            losses, is_clipped = zip(*(token_losses(episode, logprobs) for episode in duplicates[index]), strict=True)
            return torch.stack(losses).sum(), {"num_clipped": torch.stack(is_clipped).sum()}

        scoring = Scoring(self.temperature, entropy=not self.needs_old_pass)
        result = self.engine.forward_backward([same[0].sample for same in duplicates], loss, scoring)
        grad_norm = self.engine.optim_step(lr)
        scores = _by_episode(duplicates, result.scores)
        return _Update(result.loss, grad_norm, result.metrics["num_clipped"], sum(lengths), scores)

    def _score(self, episodes: Sequence[Episode], adapter: str | None = DEFAULT_ADAPTER) -> _Scores:
        is_reference = adapter == self.reference
        duplicates = _group_duplicates(episodes)
        # The reference is another policy, and chooses its own experts.
        samples = [replace(same[0].sample, routes=None) if is_reference else same[0].sample for same in duplicates]
        scoring = Scoring(self.temperature, entropy=not is_reference)
        scores = self.engine.forward(samples, scoring, adapter=adapter)
        return _by_episode(duplicates, scores)


def _group_duplicates(episodes: Iterable[Episode]) -> list[list[Episode]]:
    """Groups the episodes that have the same tokens and routes, since one pass through the model serves them all."""
    duplicates: dict[tuple[bytes, ...], list[Episode]] = {}
    for episode in episodes:
        arrays = (episode.sample.token_ids, episode.sample.supervised, episode.sample.routes)
        duplicates.setdefault(tuple(array.tobytes() for array in arrays if array is not None), []).append(episode)
    return list(duplicates.values())


def _by_episode(duplicates: list[list[Episode]], scores: list[TokenScores]) -> _Scores:
    return {episode: score for same, score in zip(duplicates, scores, strict=True) for episode in same}


def _token_mean(values: Iterable[Tensor]) -> float:
    return float(torch.cat(list(values)).double().mean())
