"""The layers of a model that can take an adapter, and the attaching of adapters to them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from lora_bridge.adapters.adapter import Adapter, EmbeddingAdapter, find_adapters
from lora_bridge.adapters.layout import FactorLayout, LayerLayout
from lora_bridge.adapters.precision import matmul_dtype
from lora_bridge.adapters.sharding import Sharding
from lora_bridge.adapters.transfer import assign_weights
from lora_bridge.adapters.weights import AdapterWeights, Factors, initial_factors
from lora_bridge.errors import UserError
from lora_bridge.ops.backends import select_gemm
from lora_bridge.spec import Backend, FactorPlan, LoraSpec, Projection, plan_adapters


@dataclass(frozen=True)
class Site:
    """A base layer on this rank. `attach` makes it call an adapter, unless there is an `unsupported_reason`."""

    layout: LayerLayout
    device: torch.device
    dtype: torch.dtype
    attach: Callable[[Adapter], None]
    sharding: Sharding = field(default_factory=Sharding)
    unsupported_reason: str | None = None
    # This rank's [tokens, hidden] part of the base weight, if the layer is the embeddings or the head.
    vocabulary_weight: Tensor | None = None

    def check_base(self, factors: Factors) -> None:
        """Refuses `factors` that were saved with another copy of this layer's weight."""
        if self.vocabulary_weight is not None:
            tokens = self.layout.columns if factors.projection.role == "embeddings" else self.layout.rows[0]
            factors.check_base(self.vocabulary_weight, tokens.start)


@dataclass(frozen=True)
class ModelSites:
    """This rank's `sites`, and the `projections` of the whole model, other ranks' included."""

    modules: list[nn.Module]
    sites: list[Site]
    projections: list[Projection]
    # Does what the model as a whole needs once adapters are in place. It runs again for each further named adapter.
    finish: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class AdapterInit:
    """How a new adapter starts: the plan of each projection that it adapts, and that projection's first factors.

    `factors_of` is a function, so that a rank makes only the factors of the layers that it holds.
    """

    plans: Mapping[str, FactorPlan]
    factors_of: Callable[[Projection], Factors]
    backend: Backend = "auto"

    @classmethod
    def from_spec(cls, spec: LoraSpec, projections: Sequence[Projection]) -> "AdapterInit":
        """Starts from random A and zero B on the projections that `spec` selects."""
        return cls.from_plans(plan_adapters(spec, projections), spec.seed, spec.backend)

    @classmethod
    def from_plans(cls, plans: Mapping[str, FactorPlan], seed: int = 0, backend: Backend = "auto") -> "AdapterInit":
        """Starts from random A and zero B."""
        return cls(plans, lambda projection: initial_factors(projection, plans[projection.name], seed), backend)

    @classmethod
    def from_weights(cls, weights: AdapterWeights, backend: Backend = "auto") -> "AdapterInit":
        """Starts as a copy of an existing adapter."""
        plans = {name: factors.plan for name, factors in weights.items()}
        return cls(plans, lambda projection: weights[projection.name], backend)

    def with_dropout(self, dropout: float) -> "AdapterInit":
        return replace(self, plans={name: replace(plan, dropout=dropout) for name, plan in self.plans.items()})


def attach_adapters(model: ModelSites, init: AdapterInit) -> None:
    """Freezes the base and gives each planned projection its adapter. An error leaves the model as it was."""
    if find_adapters(model.modules):
        raise UserError("This model already has adapters. Use load_adapter to change their values.")
    built = build_adapters(model, init)
    for module in model.modules:
        module.requires_grad_(False)
    for site, adapter in built:
        site.attach(adapter)
    model.finish()


def build_adapters(model: ModelSites, init: AdapterInit) -> list[tuple[Site, Adapter]]:
    """Makes the adapter of each of this rank's planned layers, and changes nothing in the model."""
    built = []
    for site in model.sites:
        names = [projection.name for projection in site.layout.projections if projection.name in init.plans]
        if not names:
            continue
        if site.unsupported_reason:
            raise UserError(f"Cannot adapt {names[0]}: {site.unsupported_reason}")
        if site.device.type == "meta":
            raise UserError(f"Cannot adapt {names[0]}: its weight is on the meta device. Load the model first.")
        if site.layout.experts:
            # Refuses a backend that cannot run here now, and not in the middle of a run.
            select_gemm(init.backend, site.device, matmul_dtype(site.device, site.dtype))
        layout = FactorLayout(site.layout, init.plans)
        kind = EmbeddingAdapter if layout.projections[0].role == "embeddings" else Adapter
        adapter = kind(layout, site.sharding, partial(select_gemm, init.backend), site.device, site.dtype)
        weights = {projection.name: init.factors_of(projection) for projection in layout.projections}
        site.check_base(weights[names[0]])
        assign_weights([adapter], weights)
        built.append((site, adapter.train(model.modules[0].training)))
    return built
