"""An engine whose every training call is repeated on a one-process oracle, and compared."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lora_bridge.adapters.layout import FACTORS
from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.data.sample import Sample
from lora_bridge.engines.protocol import Engine, SampleLoss, Scoring, TokenScores

_PLAIN = Scoring()


class ShadowedEngine:
    """`errors` holds the largest relative difference so far in each figure."""

    def __init__(self, engine: Engine, oracle: Engine) -> None:
        self.engine, self.oracle = engine, oracle
        self.errors = {"losses": 0.0, "gradient norms": 0.0, "gradients": 0.0}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    def start_from_random_b(self) -> AdapterWeights:
        """With B at zero, A gets no gradient, and a fault in it would pass."""
        weights, generator = self.oracle.weights(), torch.Generator().manual_seed(0)
        for factors in weights.values():
            factors.b.normal_(std=0.1 / (factors.plan.scale * factors.plan.rank**0.5), generator=generator)
        self.engine.load_weights(weights)
        self.oracle.load_weights(weights)
        return weights

    def accumulate(self, samples: Sequence[Sample], loss: SampleLoss, scoring: Scoring = _PLAIN) -> list[TokenScores]:
        expected, scores = (engine.accumulate(samples, loss, scoring) for engine in (self.oracle, self.engine))
        # Token by token: a step's loss is a function of these, and in GRPO is itself near zero.
        self._compare("losses", *(torch.cat([score.logprobs for score in each]) for each in (scores, expected)))
        return scores

    def step(self, lr: float) -> float:
        norm = self.engine.step(lr)
        self._compare("gradient norms", torch.tensor(norm), torch.tensor(self.oracle.step(lr)))
        # AdamW's first moment is a weighted sum of the gradients that the optimizer really consumed.
        ours, expected = (engine.optimizer_state().first_moments for engine in (self.engine, self.oracle))
        for name, factors in expected.items():
            for factor in FACTORS:
                self._compare("gradients", ours[name].factor(factor), factors.factor(factor))
        # Adam turns the rounding noise in a tiny gradient into a whole step, so the two would drift apart.
        self.oracle.load_weights(self.engine.weights())
        return norm

    def _compare(self, figure: str, actual: Tensor, expected: Tensor) -> None:
        error = (actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)
        self.errors[figure] = max(self.errors[figure], float(error.nan_to_num(nan=torch.inf)))
