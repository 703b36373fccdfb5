"""Reading PEFT's `LoraConfig`, as the plain mapping that its `to_dict` and adapter_config.json hold."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lora_bridge.errors import UserError
from lora_bridge.spec import FactorPlan, LoraSpec, Projection, select_projections

_HONOURED = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform"),
}
# Labels, and settings that do nothing until another option turns them on.
_INERT = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("megatron_core", "qalora_group_size", "runtime_config", "layers_pattern"),
}
_ONLY_VALUES = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True,)}


def refuse_unsupported(config: Mapping[str, Any], *, trained: bool) -> None:
    """Refuses every option in use that we do not implement, those of later PEFT releases included."""
    allowed: dict[str, tuple] = dict(_ONLY_VALUES)
    if trained:
        # How a trained adapter began is no matter, unless it changed the base weights (PiSSA, OLoRA, LoftQ, ...).
        allowed["init_lora_weights"] = (True, False, "gaussian", "eva", "orthogonal")
    refused = [
        f"{key}={value!r}"
        for key, value in config.items()
        if (value not in allowed[key] if key in allowed else value and key not in _HONOURED | _INERT)
    ]
    if refused:
        raise UserError(f"lora_bridge cannot honour these LoraConfig options: {', '.join(refused)}. Use PEFT for them.")


def plan_for(config: Mapping[str, Any], projection: Projection) -> FactorPlan:
    rank = _by_pattern(config.get("rank_pattern"), projection, config.get("r", 8))
    alpha = _by_pattern(config.get("alpha_pattern"), projection, config.get("lora_alpha", 8))
    checked = LoraSpec(rank=rank, alpha=alpha, dropout=config.get("lora_dropout") or 0.0)
    return FactorPlan(rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank), checked.dropout)


def plan_from_config(config: Mapping[str, Any], projections: Sequence[Projection]) -> dict[str, FactorPlan]:
    """The plans that a `LoraConfig` asks for on a model that has no adapter yet."""
    refuse_unsupported(config, trained=False)
    targets = _rules(config.get("target_modules"), projections)
    targets += [name.removesuffix(".weight") for name in config.get("target_parameters") or ()]
    if not targets:
        raise UserError("The LoraConfig names no target_modules or target_parameters. Try target_modules='all-linear'.")
    selected = select_projections(targets, _rules(config.get("exclude_modules"), projections), projections)
    if (layers := config.get("layers_to_transform")) not in (None, []):
        wanted = {layers} if isinstance(layers, int) else set(layers)
        if missing := wanted - {_layer_index(projection) for projection in selected}:
            raise UserError(f"layers_to_transform names layers with no target in them: {sorted(missing)}.")
        selected = [projection for projection in selected if _layer_index(projection) in wanted]
    return {projection.name: plan_for(config, projection) for projection in selected}


def peft_name(projection: Projection) -> str:
    """What PEFT matches its targets and patterns against: the module's name, or the bare parameter's."""
    return projection.name if projection.is_module or projection.num_experts else f"{projection.name}.weight"


def _rules(modules: str | Sequence[str] | None, projections: Sequence[Projection]) -> list[str]:
    if not isinstance(modules, str):
        return sorted(modules or ())
    if modules == "all-linear":
        return [modules]
    # PEFT reads any other single string as a regular expression over whole names.
    names = [projection.name for projection in projections if _fullmatch(modules, projection.name)]
    return names or [modules]


def _by_pattern(patterns: Mapping[str, Any] | None, projection: Projection, default: Any) -> Any:
    name = peft_name(projection)
    return next((value for key, value in (patterns or {}).items() if _fullmatch(rf"(.*\.)?({key})", name)), default)


def _fullmatch(pattern: str, name: str) -> bool:
    try:
        return re.fullmatch(pattern, name) is not None
    except re.error as error:
        raise UserError(f"The LoraConfig holds a bad regular expression, {pattern!r}: {error}.") from None


def _layer_index(projection: Projection) -> int | None:
    found = re.search(r"\.(\d+)\.", projection.name)
    return int(found[1]) if found else None
