"""The values that go into an engine and come out of it. `engines/base.py` has the engine's methods."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.data.sample import Sample
from lora_bridge.errors import UserError

# The adapter that a recipe describes, and that every call acts on unless it names another.
DEFAULT_ADAPTER = "default"

# What one term of a loss is about: a sample, or a group of samples that stays in one micro-batch.
LossItem = Sample | Sequence[Sample]
Metrics = Mapping[str, Tensor | float]
# Takes an item's index and the log-probabilities of its supervised tokens: a tensor for a sample, and a list of tensors
# for a group. Returns the item's term of the loss, alone or with metrics. Terms and metrics are summed over the items,
# so a loss divides by counts over the whole step, and no split into micro-batches or ranks changes the result.
Loss = Callable[[int, Any], Tensor | tuple[Tensor, Metrics]]


@dataclass(frozen=True)
class TokenScores:
    """The scores of one sample's supervised tokens, in fp32 on the CPU. `entropy` is zero unless it was asked for."""

    logprobs: Tensor
    entropy: Tensor


@dataclass(frozen=True)
class LossResult:
    """The loss and its metrics, each summed over the items, and the scores of every sample, with groups flattened."""

    loss: float
    metrics: dict[str, float]
    scores: list[TokenScores]


@dataclass(frozen=True)
class Scoring:
    """How logits become scores: the temperature that divides them, and whether to compute entropies too."""

    temperature: float = 1.0
    entropy: bool = False


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """The settings that both engines take. They hold for every adapter."""

    micro_batch_size: int = 1
    recompute: bool | Literal["selective"] = False
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    b_lr_ratio: float = 1.0
    sampling_batch_size: int = 256
    cuda_graphs: bool = True
    # These two are for the transformers engine alone.
    offload_activations: bool = False
    expert_chunk_tokens: int | None = None


@dataclass(frozen=True)
class ModelSource:
    """Where a base model comes from, and the form in which to load it."""

    path: str
    dtype: torch.dtype
    revision: str | None = None
    trust_remote_code: bool = False
    keep_packed: bool = True  # Whether a transformers model keeps quantised experts in that form.
    quantize: Literal["nf4", "fp8"] | None = None  # The form to which a transformers model's experts are rounded.

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


@dataclass(frozen=True)
class OptimizerState:
    """AdamW's moments, unsharded and named like the adapter, and the number of updates behind them."""

    first_moments: AdapterWeights
    second_moments: AdapterWeights
    num_updates: int


def samples_of(item: LossItem) -> Sequence[Sample]:
    return [item] if isinstance(item, Sample) else item


def call_loss(loss: Loss, index: int, item: LossItem, logprobs: Sequence[Tensor]) -> tuple[Tensor, Metrics]:
    """Returns one item's term of the loss and its metrics, given the log-probabilities of each of its samples."""
    result = loss(index, logprobs[0] if isinstance(item, Sample) else list(logprobs))
    term, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(term, Tensor) or term.numel() != 1:
        found = f"a tensor of shape {list(term.shape)}" if isinstance(term, Tensor) else f"a {type(term).__name__}"
        raise UserError(f"A loss must return a tensor with one value, such as -logprobs.sum(). It returned {found}.")
    if not isinstance(metrics, Mapping) or any(isinstance(x, Tensor) and x.numel() != 1 for x in metrics.values()):
        raise UserError("The metrics that a loss returns must be a dict with one number for each name.")
    return term.reshape(()), metrics
