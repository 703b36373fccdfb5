"""From graded groups of completions to optimizer updates and their figures, on any engine."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from lora_bridge.adapters.adapter import disabled, find_adapters
from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.console import log
from lora_bridge.data.sample import Sample
from lora_bridge.engines.protocol import Engine, Scoring, TokenScores
from lora_bridge.recipe.schema import Recipe
from lora_bridge.tasks.grpo.losses import Objective, Signal, kl_estimate


@dataclass(frozen=True, eq=False)
class Episode:
    """A prompt with one completion, which is what `sample` supervises. A masked one counts nowhere in the loss."""

    sample: Sample
    sampler_logprobs: Tensor
    advantage: float
    is_masked: bool = False


Groups = Sequence[Sequence[Episode]]
_Scores = dict[Episode, TokenScores]


@dataclass(frozen=True)
class _Update:
    loss: float
    grad_norm: float
    num_clipped: int
    num_tokens: int
    scores: _Scores


class Learner:
    def __init__(self, recipe: Recipe, engine: Engine) -> None:
        self.engine, self.settings = engine, recipe.grpo
        self.objective = Objective.from_recipe(recipe.grpo, recipe.rollout.max_new_tokens)
        self.temperature = recipe.rollout.temperature
        # With one update and no dropout, that update's own forward pass is the old policy.
        self.needs_old_pass = recipe.grpo.updates_per_rollout > 1 or recipe.lora.dropout > 0

    def learn(self, groups: Groups, lr: float, reference: AdapterWeights | None) -> dict[str, float]:
        """Updates the adapter. With no `reference`, KL is measured against the base model."""
        episodes = [episode for group in groups for episode in group]
        trained = [episode for episode in episodes if self._teaches(episode)]
        # Figures that the loss does not need are estimated from one completion of each group.
        watched = episodes if self.objective.kl_coef else [group[0] for group in groups]
        with self._as_reference(reference):
            references = self._score(watched, is_reference=True)
        unscored = [episode for episode in watched if not self._teaches(episode)]
        old = self._score([*trained, *unscored] if self.needs_old_pass else unscored)

        updates: list[_Update] = []
        for part in self._mini_batches(groups):
            update = self._update(part, old, references, lr)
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
        return {
            "loss": fmean(update.loss for update in updates),
            "grad_norm": fmean(update.grad_norm for update in updates),
            "tokens": sum(episode.sample.num_supervised for episode in episodes if not episode.is_masked),
            "kl": _token_mean(kl_estimate(scores[e].logprobs, references[e].logprobs) for e in watched),
            "entropy": _token_mean(scores[episode].entropy for episode in watched),
            "clip_fraction": sum(u.num_clipped for u in updates) / max(1, sum(u.num_tokens for u in updates)),
            "logprob_gap": _token_mean((score.logprobs - e.sampler_logprobs).abs() for e, score in scores.items()),
        }

    def _teaches(self, episode: Episode) -> bool:
        return not episode.is_masked and bool(episode.advantage or self.objective.kl_coef)

    def _mini_batches(self, groups: Groups) -> list[list[Episode]]:
        """The unmasked episodes of each update. A group is never split."""
        num_updates = self.settings.updates_per_rollout
        parts = np.array_split(np.arange(len(groups)), self.settings.num_mini_batches)
        batches = [[e for index in part.tolist() for e in groups[index] if not e.is_masked] for part in parts]
        return batches * (num_updates // len(batches))

    def _update(self, episodes: list[Episode], old: _Scores, references: _Scores, lr: float) -> _Update:
        lengths = [episode.sample.num_supervised for episode in episodes]
        divisors = dict(zip(episodes, self.objective.divisors(lengths), strict=True))
        twins = _identical(filter(self._teaches, episodes))
        if not twins:
            return _Update(0.0, 0.0, 0, sum(lengths), {})

        def token_losses(episode: Episode, logprobs: Tensor) -> tuple[Tensor, Tensor]:
            known = (scores[episode].logprobs if episode in scores else None for scores in (old, references))
            losses, clipped = self.objective.token_losses(
                logprobs, Signal(episode.advantage, episode.sampler_logprobs, *known)
            )
            return losses / divisors[episode], clipped

        def loss(index: int, logprobs: Tensor) -> Tensor:
            return torch.stack([token_losses(episode, logprobs)[0] for episode in twins[index]]).sum()

        scoring = Scoring(self.temperature, entropy=not self.needs_old_pass)
        scores = _spread(twins, self.engine.accumulate([same[0].sample for same in twins], loss, scoring))
        # A rank sees only its own samples' terms, so the figures are worked out again from everyone's scores.
        losses, clipped = map(torch.cat, zip(*(token_losses(e, s.logprobs) for e, s in scores.items()), strict=True))
        return _Update(float(losses.double().sum()), self.engine.step(lr), int(clipped.sum()), sum(lengths), scores)

    def _score(self, episodes: Sequence[Episode], *, is_reference: bool = False) -> _Scores:
        if not episodes:
            return {}
        twins = _identical(episodes)
        # The reference is another policy, and chooses its own experts.
        samples = [replace(same[0].sample, routes=None) if is_reference else same[0].sample for same in twins]
        return _spread(twins, self.engine.score(samples, Scoring(self.temperature, entropy=not is_reference)))

    @contextmanager
    def _as_reference(self, reference: AdapterWeights | None) -> Iterator[None]:
        if reference is None:
            with disabled(find_adapters(self.engine.chunks)):
                yield
            return
        current = self.engine.weights()
        self.engine.load_weights(reference)
        try:
            yield
        finally:
            self.engine.load_weights(current)


def _identical(episodes: Iterable[Episode]) -> list[list[Episode]]:
    """Episodes with the same tokens and routes, which need one pass through the model between them."""
    twins: dict[tuple[bytes, ...], list[Episode]] = {}
    for episode in episodes:
        arrays = (episode.sample.token_ids, episode.sample.supervised, episode.sample.routes)
        twins.setdefault(tuple(array.tobytes() for array in arrays if array is not None), []).append(episode)
    return list(twins.values())


def _spread(twins: list[list[Episode]], scores: list[TokenScores]) -> _Scores:
    return {episode: score for same, score in zip(twins, scores, strict=True) for episode in same}


def _token_mean(values: Iterable[Tensor]) -> float:
    return float(torch.cat(list(values)).double().mean())
