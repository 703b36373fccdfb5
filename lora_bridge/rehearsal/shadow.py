"""Wraps an engine, repeats each of its four verbs on the oracle, and keeps the largest differences."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_bridge.adapters.layout import FACTORS, Factor
from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.data.sample import Sample
from lora_bridge.engines.base import PLAIN_SCORING, Engine
from lora_bridge.engines.protocol import DEFAULT_ADAPTER, Loss, LossItem, LossResult, Scoring, TokenScores, samples_of
from lora_bridge.rehearsal.oracle import Oracle
from lora_bridge.sampling.protocol import Completion, Decoding, NextTurn, Request, as_sample

# One tensor for each factor of each projection.
_PerFactor = dict[tuple[str, Factor], Tensor]


class ShadowedEngine:
    """Wraps an engine, and compares the results of a task's calls with the oracle's.

    `errors` holds the largest relative difference so far in each quantity. The oracle takes the engine's weights at
    every call and never updates its own. Adam turns the rounding noise in a tiny gradient into a whole step, so two
    sets of weights would drift apart.
    """

    def __init__(self, engine: Engine, oracle: Oracle) -> None:
        self.engine = engine
        self.oracle = oracle
        self.errors = dict.fromkeys(("losses", "gradient norms", "gradients", "sampled log-probabilities"), 0.0)
        self._gradients: defaultdict[str, _PerFactor] = defaultdict(dict)
        self._first_moments: defaultdict[str, _PerFactor] = defaultdict(dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    def forward(
        self, samples: Sequence[LossItem], scoring: Scoring = PLAIN_SCORING, *, adapter: str | None = DEFAULT_ADAPTER
    ) -> list[TokenScores]:
        scores = self.engine.forward(samples, scoring, adapter=adapter)
        if samples:
            weights = self._weights(adapter)
            flat = [sample for item in samples for sample in samples_of(item)]
            self._compare_scores(scores, [self.oracle.logprobs(s, weights, scoring.temperature) for s in flat])
        return scores

    def forward_backward(
        self, items: Sequence[LossItem], loss: Loss, scoring: Scoring = PLAIN_SCORING, *, adapter: str = DEFAULT_ADAPTER
    ) -> LossResult:
        result = self.engine.forward_backward(items, loss, scoring, adapter=adapter)
        weights = {
            name: replace(factors, a=factors.a.requires_grad_(), b=factors.b.requires_grad_())
            for name, factors in self._weights(adapter).items()
        }
        expected = []
        for index, item in enumerate(items):
            logprobs = [self.oracle.logprobs(sample, weights, scoring.temperature) for sample in samples_of(item)]
            term = loss(index, logprobs[0] if isinstance(item, Sample) else logprobs)
            (term[0] if isinstance(term, tuple) else term).backward()
            expected += [values.detach() for values in logprobs]
        self._compare_scores(result.scores, expected)
        pending = self._gradients[adapter]
        for key, factor in _per_factor(weights).items():
            gradient = torch.zeros_like(factor) if factor.grad is None else factor.grad
            pending[key] = pending.get(key, 0) + gradient
        return result

    def optim_step(self, lr: float, *, adapter: str = DEFAULT_ADAPTER) -> float:
        norm = self.engine.optim_step(lr, adapter=adapter)
        gradients = self._gradients.pop(adapter)
        expected_norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).double().norm()
        self._compare("gradient norms", torch.tensor(norm), expected_norm)

        # AdamW's first moment is a weighted sum of the clipped gradients that the optimizer really consumed.
        limit = self.engine.settings.max_grad_norm
        clip_ratio = 1.0 if limit is None else min(1.0, limit / (float(expected_norm) + 1e-6))
        beta = self.engine.settings.betas[0]
        expected = self._first_moments[adapter]
        for key, moment in _per_factor(self.engine.optimizer_state(adapter).first_moments).items():
            expected[key] = beta * expected.get(key, 0) + (1 - beta) * clip_ratio * gradients[key]
            self._compare("gradients", moment, expected[key])
        return norm

    def sample(
        self, requests: Sequence[Request], decoding: Decoding, *, adapter: str | None = DEFAULT_ADAPTER
    ) -> list[list[Completion]]:
        turns: list[tuple[NDArray[np.integer], Completion]] = []
        groups = self.engine.sample([_recording(request, turns) for request in requests], decoding, adapter=adapter)
        weights = self._weights(adapter)
        for context, completion in (turn for theirs in self.engine.world.gather(turns) for turn in theirs):
            # Without its routes, so that the oracle also checks the sampler's choice of experts.
            sample = replace(as_sample(context, completion), routes=None)
            sampled = torch.from_numpy(completion.logprobs)
            expected = self.oracle.logprobs(sample, weights, decoding.temperature or 1.0)
            self._compare("sampled log-probabilities", sampled, expected)
            if decoding.temperature == 0:  # Each token must also be the likeliest.
                likeliest = self.oracle.distributions(sample, weights, 1.0).amax(1)
                self._compare("sampled log-probabilities", sampled, likeliest)
        return groups

    def _weights(self, adapter: str | None) -> AdapterWeights:
        return {} if adapter is None else self.engine.weights(adapter)

    def _compare_scores(self, scores: Sequence[TokenScores], expected: list[Tensor]) -> None:
        # Token by token: a step's loss is a function of these, and in GRPO is itself near zero.
        self._compare("losses", torch.cat([score.logprobs for score in scores]), torch.cat(expected))

    def _compare(self, quantity: str, actual: Tensor, expected: Tensor) -> None:
        error = (actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)
        self.errors[quantity] = max(self.errors[quantity], float(error.nan_to_num(nan=torch.inf)))


def _per_factor(weights: AdapterWeights) -> _PerFactor:
    return {(name, factor): factors.factor(factor) for name, factors in weights.items() for factor in FACTORS}


def _recording(request: Request, turns: list[tuple[NDArray[np.integer], Completion]]) -> Request:
    """Returns a copy of `request` that adds each of its turns to `turns`, with all the tokens that came before it."""
    contexts = [request.token_ids] * len(request.seeds)

    def on_turn(place: int, turn: Completion) -> Future[NextTurn | None] | None:
        turns.append((contexts[place], turn))
        reply = request.on_turn and request.on_turn(place, turn)
        if reply is not None and (next_turn := reply.result()) is not None:
            contexts[place] = np.concatenate([contexts[place], turn.token_ids, next_turn.token_ids])
        return reply

    return replace(request, on_turn=on_turn)
