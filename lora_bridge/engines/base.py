"""The engine: a loaded base model with named adapters, and the four verbs that tasks are written on.

The verbs are `forward`, `forward_backward`, `optim_step` and `sample`. Every rank calls every method with the same
arguments and gets the same result; the engine decides which rank works on which sample.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.adapters.transfer import ValueOf, assign_weights, collect_weights, local_values
from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.distributed import World
from lora_bridge.engines.batching import Batch
from lora_bridge.engines.optimizer import AdapterOptimizer
from lora_bridge.engines.protocol import (
    DEFAULT_ADAPTER,
    EngineSettings,
    Loss,
    LossItem,
    LossResult,
    OptimizerState,
    Scoring,
    TokenScores,
)
from lora_bridge.errors import UserError, did_you_mean
from lora_bridge.models import adapted
from lora_bridge.models.sites import AdapterInit
from lora_bridge.models.switching import AdapterSwitch
from lora_bridge.sampling.protocol import Completion, Decoding, Request
from lora_bridge.spec import Projection

PLAIN_SCORING = Scoring()


@dataclass
class _NamedAdapter:
    """This rank's part of one adapter. The optimizer is made on first use, so a frozen reference costs none."""

    layers: list[Adapter]
    targets: frozenset[str]  # the names of the projections that it adapts, on any rank
    optimizer: AdapterOptimizer | None = None
    version: int = 0  # Goes up whenever the weights may have changed.


class Engine(ABC):
    """Runs one base model, on which named adapters take turns. Each has its own gradients and optimizer state.

    Adapters that the model already has become the adapter "default". Where `adapter` may be None, that is the base.
    """

    def __init__(self, modules: list[nn.Module], settings: EngineSettings, world: World) -> None:
        self.settings = settings
        self.world = world
        self.device = next(parameter for module in modules for parameter in module.parameters()).device
        sites = adapted.find_sites(modules)
        self.projections = sites.projections
        self._is_sharded = adapted.is_megatron(modules)
        self._switch = AdapterSwitch(sites)
        self._adapters: dict[str, _NamedAdapter] = {}
        if plans := adapted.plans_of(modules):
            self._adapters[DEFAULT_ADAPTER] = _NamedAdapter(self._switch.active, frozenset(plans))

    @property
    def adapter_names(self) -> list[str]:
        return list(self._adapters)

    def add_adapter(self, name: str, init: AdapterInit) -> None:
        """Adds an adapter, whose targets and ranks may differ from those of the others."""
        if name in self._adapters:
            raise UserError(f"There is already an adapter named {name!r}. Choose another name.")
        self._adapters[name] = _NamedAdapter(self._switch.build(init), frozenset(init.plans))

    def adapted_projections(self, adapter: str = DEFAULT_ADAPTER) -> list[Projection]:
        """Returns the projections of the whole model that the adapter changes."""
        return [projection for projection in self.projections if projection.name in self._named(adapter).targets]

    @torch.no_grad()
    def forward(
        self, samples: Sequence[LossItem], scoring: Scoring = PLAIN_SCORING, *, adapter: str | None = DEFAULT_ADAPTER
    ) -> list[TokenScores]:
        """Scores the supervised tokens of each sample, with no gradients and no dropout.

        A group of samples stays in one micro-batch, where they can share a prompt. The scores come as a flat list.
        """
        self._activate(adapter)
        if not samples:
            return []
        batch = Batch(samples, None, self.device)
        self._run(batch, scoring, None)
        return batch.gather(self.world).scores

    @torch.enable_grad()
    def forward_backward(
        self, items: Sequence[LossItem], loss: Loss, scoring: Scoring = PLAIN_SCORING, *, adapter: str = DEFAULT_ADAPTER
    ) -> LossResult:
        """Adds the gradient of `loss`, summed over `items`, to the adapter's pending gradients. There must be items."""
        optimizer = self._optimizer(adapter)
        self._activate(adapter)
        batch = Batch(items, loss, self.device)
        with optimizer.accumulating():
            self._run(batch, scoring, optimizer)
        return batch.gather(self.world)

    def version(self, adapter: str = DEFAULT_ADAPTER) -> int:
        """Returns a number that goes up whenever the adapter's weights may have changed."""
        return self._named(adapter).version

    def optim_step(self, lr: float, *, adapter: str = DEFAULT_ADAPTER) -> float:
        """Clips, applies and clears the adapter's pending gradients, and returns their norm before clipping.

        If that norm is not finite, the gradients are cleared and nothing else changes.
        """
        named = self._named(adapter)
        if named.optimizer is None or not named.optimizer.has_gradients:
            raise UserError(f"The adapter {adapter!r} has no gradients to apply. Call forward_backward on it first.")
        self._activate(adapter)
        named.version += 1
        return named.optimizer.step(lr)

    def sample(
        self, requests: Sequence[Request], decoding: Decoding, *, adapter: str | None = DEFAULT_ADAPTER
    ) -> list[list[Completion]]:
        """Returns the completions of each request. The ranks share the requests out."""
        # A resumed run sets its sampler up in another step than an unbroken run, which must not shift dropout's masks.
        with torch.random.fork_rng(devices=[]):
            groups = self._sample(requests, decoding, adapter)
        if not all(np.isfinite(completion.logprobs).all() for group in groups for completion in group):
            raise UserError("The model's logits are not finite. If training has diverged, lower train.lr.")
        return groups

    def sampling_unsupported_reason(self) -> str | None:
        """Returns a sentence on why `sample` cannot work here, or None if it can."""
        return None

    @abstractmethod
    def release_sampler(self) -> None:
        """Frees the memory that only `sample` needs. A later call of `sample` takes it again."""

    def seed(self, seed: int) -> None:
        """Seeds every random stream that a training pass draws from."""
        torch.manual_seed(seed)

    def weights(self, adapter: str = DEFAULT_ADAPTER) -> AdapterWeights:
        """Returns a copy of the whole adapter, on the CPU."""
        return self._collect(self._up_to_date(adapter), torch.Tensor.detach)

    def load_weights(self, weights: AdapterWeights, adapter: str = DEFAULT_ADAPTER) -> None:
        """Overwrites the adapter with `weights`, which must have the shapes that `weights()` returns."""
        named = self._up_to_date(adapter)
        assign_weights(named.layers, weights)
        named.version += 1

    def optimizer_state(self, adapter: str = DEFAULT_ADAPTER) -> OptimizerState:
        """Returns a copy of the adapter's whole optimizer state, which any engine and parallel layout can load."""
        optimizer = self._optimizer(adapter)
        first = self._collect(self._named(adapter), partial(optimizer.moment, "exp_avg"))
        second = self._collect(self._named(adapter), partial(optimizer.moment, "exp_avg_sq"))
        return OptimizerState(first, second, optimizer.num_updates)

    def load_optimizer_state(self, state: OptimizerState, adapter: str = DEFAULT_ADAPTER) -> None:
        layers = self._named(adapter).layers
        pairs = zip(local_values(layers, state.first_moments), local_values(layers, state.second_moments), strict=True)
        moments = {parameter: (first, second) for (parameter, first), (_, second) in pairs}
        self._optimizer(adapter).load(moments, state.num_updates)

    @abstractmethod
    def _run(self, batch: Batch, scoring: Scoring, optimizer: AdapterOptimizer | None) -> None:
        """Runs this rank's micro-batches through the active adapter, and backward too if there is an `optimizer`."""

    @abstractmethod
    def _sample(self, requests: Sequence[Request], decoding: Decoding, adapter: str | None) -> list[list[Completion]]:
        """Returns the completions of all the requests, on every rank."""

    @abstractmethod
    def _new_optimizer(self, layers: list[Adapter]) -> AdapterOptimizer:
        """Returns an optimizer for the active adapter, of which `layers` is this rank's part."""

    def _named(self, adapter: str) -> _NamedAdapter:
        if adapter is None:
            raise UserError("adapter=None is the base model, which can only be scored and sampled. Name an adapter.")
        if adapter not in self._adapters:
            known = ", ".join(map(repr, self._adapters)) or "none"
            hint = did_you_mean(str(adapter), self._adapters)
            raise UserError(f"There is no adapter named {adapter!r}.{hint} The adapters are: {known}.")
        return self._adapters[adapter]

    def _activate(self, adapter: str | None) -> None:
        self._switch.activate([] if adapter is None else self._named(adapter).layers)

    def _optimizer(self, adapter: str) -> AdapterOptimizer:
        named = self._named(adapter)
        if named.optimizer is None:
            self._activate(adapter)
            named.optimizer = self._new_optimizer(named.layers)
        return named.optimizer

    def _up_to_date(self, adapter: str) -> _NamedAdapter:
        named = self._named(adapter)
        if named.optimizer is not None:
            named.optimizer.wait_for_parameters()
        return named

    def _collect(self, named: _NamedAdapter, value_of: ValueOf) -> AdapterWeights:
        return collect_weights(named.layers, sharded=self._is_sharded, value_of=value_of)
