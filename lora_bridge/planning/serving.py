"""Says, before training, which of a recipe's targets vLLM or SGLang could not serve as an adapter."""

from transformers import PretrainedConfig

from lora_bridge.console import log
from lora_bridge.engines.huggingface.loading import build_skeleton
from lora_bridge.errors import UserError
from lora_bridge.formats.consumers import CONSUMERS
from lora_bridge.formats.consumers.server import Server
from lora_bridge.formats.reading import read_adapter
from lora_bridge.models.adapted import find_sites
from lora_bridge.planning.settings import model_source
from lora_bridge.recipe.schema import Recipe
from lora_bridge.spec import FactorPlan, Projection, layer_pattern, plan_adapters

_MAX_NAMED = 4


def check_serving(recipe: Recipe, config: PretrainedConfig, rollout_backend: str | None) -> None:
    """Refuses an adapter that the recipe's rollout server cannot load. With no such server, it only logs a line."""
    servers = {name: consumer for name, consumer in CONSUMERS.items() if isinstance(consumer, Server)}
    needed = servers.get(rollout_backend or "")
    plans = _plans(recipe, config)
    if needed is not None:
        _require_servable(needed, plans, config)
        return
    limits = [
        f"{server.name} cannot adapt {_summary(unserved)}"
        for server in servers.values()
        if (unserved := [projection for projection in plans if server.unsupported_reason(projection, config)])
    ]
    if limits:
        log(f"note: {'; '.join(limits)}. To serve this run there, use the result of `lora-bridge merge`.")


def _plans(recipe: Recipe, config: PretrainedConfig) -> dict[Projection, FactorPlan]:
    projections = find_sites(build_skeleton(config, model_source(recipe.model))).projections
    if recipe.lora.init_from:
        try:
            return {f.projection: f.plan for f in read_adapter(recipe.lora.init_from, projections).values()}
        except UserError:  # A run that resumes no longer needs that adapter. Any other reports the error later.
            return {}
    plans = plan_adapters(recipe.lora_spec(), projections)
    return {projection: plans[projection.name] for projection in projections if projection.name in plans}


def _require_servable(server: Server, plans: dict[Projection, FactorPlan], config: PretrainedConfig) -> None:
    start = f"rollout.backend={server.format}, but {server.name}"
    reasons = {projection: reason for projection in plans if (reason := server.unsupported_reason(projection, config))}
    if reasons:
        raise UserError(
            f"{start} cannot adapt {_summary(list(reasons))}: {'; '.join(dict.fromkeys(reasons.values()))}. "
            "Leave those out with lora.exclude, or set rollout.backend=local."
        )
    rank = max((plan.rank for plan in plans.values()), default=0)
    if server.max_rank is not None and rank > server.max_rank:
        raise UserError(f"{start} serves ranks up to {server.max_rank}, not {rank}. Lower lora.rank.")


def _summary(projections: list[Projection]) -> str:
    """Names the first few kinds of `projections`, in a form that `lora.exclude` takes."""
    names = list(dict.fromkeys(layer_pattern(p.name).rpartition("*.")[2] for p in projections))
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
