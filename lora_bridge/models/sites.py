"""What a model family tells the core about its layers, and the attaching of adapters to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

from lora_bridge.adapters.adapter import Adapter, find_adapters
from lora_bridge.adapters.layout import FactorLayout, LayerLayout
from lora_bridge.adapters.precision import matmul_dtype
from lora_bridge.adapters.sharding import Sharding
from lora_bridge.adapters.transfer import assign_weights
from lora_bridge.adapters.weights import Factors
from lora_bridge.errors import UserError
from lora_bridge.ops.backends import select_gemm
from lora_bridge.spec import Backend, FactorPlan, Projection


@dataclass(frozen=True)
class Site:
    """A base layer on this rank. `attach` makes it call an adapter, unless there is an `unsupported_reason`."""

    layout: LayerLayout
    device: torch.device
    dtype: torch.dtype
    attach: Callable[[Adapter], None]
    sharding: Sharding = field(default_factory=Sharding)
    unsupported_reason: str | None = None


@dataclass(frozen=True)
class ModelSites:
    """This rank's `sites`, and the `projections` of the whole model, other ranks' included."""

    modules: list[nn.Module]
    sites: list[Site]
    projections: list[Projection]
    # Runs once the adapters are in place, for what the model as a whole needs.
    finish: Callable[[], None] = lambda: None


def attach_adapters(
    model: ModelSites,
    plans: Mapping[str, FactorPlan],
    factors_of: Callable[[Projection], Factors],
    backend: Backend,
) -> None:
    """Freezes the base and gives each planned projection its adapter. An error leaves the model as it was."""
    if find_adapters(model.modules):
        raise UserError("This model already has adapters. Use load_adapter to change their values.")
    built = []
    for site in model.sites:
        names = [projection.name for projection in site.layout.projections if projection.name in plans]
        if not names:
            continue
        if site.unsupported_reason:
            raise UserError(f"Cannot adapt {names[0]}: {site.unsupported_reason}")
        if site.device.type == "meta":
            raise UserError(f"Cannot adapt {names[0]}: its weight is on the meta device. Load the model first.")
        if site.layout.experts:
            select_gemm(backend, site.device, matmul_dtype(site.device, site.dtype))  # refuses now, not mid-run
        layout = FactorLayout(site.layout, plans)
        adapter = Adapter(layout, site.sharding, partial(select_gemm, backend), site.device, site.dtype)
        assign_weights([adapter], {projection.name: factors_of(projection) for projection in layout.projections})
        built.append((site, adapter))

    for module in model.modules:
        module.requires_grad_(False)
    for site, adapter in built:
        site.attach(adapter.train(model.modules[0].training))
    model.finish()
