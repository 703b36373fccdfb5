"""What the training loop asks of an engine.

Every rank calls every method with the same arguments and gets the same result. The engine decides which rank works on
which sample.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.data.sample import Sample

# (index of a sample, log-probabilities of its supervised tokens) -> that sample's term of the step's loss.
# The terms are summed as they are: a task divides by counts over the whole step, so no split of it changes the result.
SampleLoss = Callable[[int, Tensor], Tensor]
# Adds the adapters to a model that has its base weights.
Injector = Callable[[list[nn.Module]], None]


@dataclass(frozen=True)
class TokenScores:
    """One sample's supervised tokens, in fp32 on the CPU. `entropy` is zero unless it was asked for."""

    logprobs: Tensor
    entropy: Tensor


@dataclass(frozen=True)
class Scoring:
    temperature: float = 1.0
    entropy: bool = False


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    micro_batch_size: int = 1
    recompute: bool | Literal["selective"] = False
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    b_lr_ratio: float = 1.0


@dataclass(frozen=True)
class ModelSource:
    path: str
    dtype: torch.dtype
    revision: str | None = None
    trust_remote_code: bool = False
    keep_packed: bool = True  # MXFP4 experts, on the transformers engine

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


@dataclass(frozen=True)
class OptimizerState:
    """AdamW's moments, unsharded and named like the adapter, and the number of updates behind them."""

    first_moments: AdapterWeights
    second_moments: AdapterWeights
    num_updates: int


def clip_ratio(norm: float, limit: float | None) -> float:
    """What to multiply the gradients by, as torch's `clip_grad_norm_` has it."""
    return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))


class Engine(Protocol):
    chunks: list[nn.Module]

    def score(self, samples: Sequence[Sample], scoring: Scoring = ...) -> list[TokenScores]:
        """A forward pass with no gradients and no dropout."""

    def accumulate(self, samples: Sequence[Sample], loss: SampleLoss, scoring: Scoring = ...) -> list[TokenScores]:
        """Sets the gradients to those of the summed loss terms. `samples` is not empty."""

    def step(self, lr: float) -> float:
        """Clips and applies the gradients, and returns their norm before clipping. If that is not finite, no change."""

    def weights(self) -> AdapterWeights: ...

    def load_weights(self, weights: AdapterWeights) -> None:
        """`weights` has the shapes that `weights()` gives."""

    def optimizer_state(self) -> OptimizerState: ...

    def load_optimizer_state(self, state: OptimizerState) -> None: ...
