"""Finds, reads and sets the adapters of either kind of model: transformers, or Megatron with its list of chunks."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from lora_bridge.adapters.adapter import Adapter, find_adapters
from lora_bridge.adapters.transfer import assign_weights, collect_weights
from lora_bridge.adapters.weights import AdapterWeights, Factors
from lora_bridge.distributed import gather_objects
from lora_bridge.errors import UserError
from lora_bridge.models.sites import AdapterInit, ModelSites, attach_adapters, build_adapters
from lora_bridge.spec import Backend, FactorPlan

Model = nn.Module | Sequence[nn.Module]


def chunks_of(model: Model) -> list[nn.Module]:
    return [model] if isinstance(model, nn.Module) else list(model)


def is_megatron(model: Model) -> bool:
    """Returns whether the model has Megatron or TE layers. It goes by class names, so that it imports neither."""
    classes = {base for module in chunks_of(model)[0].modules() for base in type(module).__mro__}
    return any(base.__module__.startswith(("megatron.core.", "transformer_engine.")) for base in classes)


def find_sites(model: Model) -> ModelSites:
    """Returns the layers that can take an adapter. On a Megatron model, every rank must call it."""
    if is_megatron(model):
        from lora_bridge.models.megatron.sites import find_sites as find_megatron_sites

        return find_megatron_sites(chunks_of(model))
    from lora_bridge.models.huggingface.sites import find_sites as find_huggingface_sites

    (module,) = chunks_of(model)
    return find_huggingface_sites(module)


def adapters_of(model: Model) -> list[Adapter]:
    return find_adapters(chunks_of(model))


def plans_of(model: Model) -> dict[str, FactorPlan]:
    """Returns the plan of each adapted projection in the whole model, other ranks' included."""
    plans = {name: plan for adapter in adapters_of(model) for name, plan in adapter.layout.plans.items()}
    if is_megatron(model):
        return {name: plan for theirs in gather_objects(plans) for name, plan in theirs.items()}
    return plans


def get_weights(model: Model) -> AdapterWeights:
    """Returns a copy of the model's whole adapter on the CPU. On a Megatron model, every rank must call it."""
    weights = collect_weights(adapters_of(model), sharded=is_megatron(model))
    if not weights:
        raise UserError("This model has no adapters. Call inject or load_adapter first.")
    return weights


def set_weights(model: Model, sites: ModelSites, weights: AdapterWeights, backend: Backend = "auto") -> None:
    """Makes the model compute `weights`, adding adapters of their shape if it has none."""
    plans = plans_of(model)
    if not plans:
        attach_adapters(sites, AdapterInit.from_weights(weights, backend))
        return
    # `all-linear` once took towers and some routers. An adapter from then gets its layers there now.
    extra = {
        name: weights[name] for name in weights.keys() - plans.keys() if weights[name].projection.was_in_all_linear
    }
    if different := sorted(plans.keys() ^ (weights.keys() - extra.keys())):
        owner = "the model" if different[0] in plans else "the adapter"
        raise UserError(
            f"The adapter and the model's adapters differ in {len(different)} projections: only {owner} has "
            f"{different[0]}. Load it into a model without adapters."
        )
    for site in sites.sites:
        if factors := weights.get(site.layout.projections[0].name):
            site.check_base(factors)
    added = build_adapters(sites, AdapterInit.from_weights(extra, backend))
    assign_weights(adapters_of(model), {name: _fitted(weights[name], plan) for name, plan in plans.items()})
    for site, adapter in added:
        site.attach(adapter)


def _fitted(factors: Factors, plan: FactorPlan) -> Factors:
    """Returns the same update as `factors`, in the shape and scale of `plan`."""
    name = factors.projection.name
    a, b = factors.a, factors.b
    if factors.plan.rank != plan.rank:
        raise UserError(
            f"The adapter has rank {factors.plan.rank} at {name}, and the model's has {plan.rank}. "
            "Load it into a model without adapters."
        )
    if factors.projection.num_experts:
        a, b = factors.per_expert("a"), factors.per_expert("b")
        if (plan.shared_a and (a != a[:1]).any()) or (plan.shared_b and (b != b[:1]).any()):
            raise UserError(f"The adapter differs between experts at {name}, where the model's adapter is shared.")
        a, b = a[:1] if plan.shared_a else a, b[:1] if plan.shared_b else b
    ratio = factors.plan.scale / plan.scale
    return replace(factors, plan=plan, a=a, b=b if abs(ratio - 1) < 1e-9 else b * ratio)
