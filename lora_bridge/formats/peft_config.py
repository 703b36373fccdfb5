"""Interprets PEFT's `LoraConfig`, as the plain mapping that its `to_dict` and adapter_config.json hold."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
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
    "fan_in_fan_out",  # PEFT overrides it with what each layer is.
}
# Records of how an adapter began or was stored, which mean nothing for a new one.
_INERT_ONCE_TRAINED = {
    *("eva_config", "lora_B_layout", "unsloth_fused_expert_lora"),
    *("ensure_weight_tying", "target_modules_to_tie"),
}
_NAMES = (list, set, tuple)
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("lora_alpha", "lora_dropout"), (int, float)),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), (dict,)),
    **dict.fromkeys(("target_modules", "exclude_modules"), (str, *_NAMES)),
    **dict.fromkeys(("peft_version", "base_model_name_or_path", "revision"), (str,)),
    "r": (int,),
    "use_rslora": (bool,),
    "target_parameters": _NAMES,
    "layers_to_transform": (int, *_NAMES),
}
_ITEM_TYPES = {"rank_pattern": (int,), "alpha_pattern": (int, float), "layers_to_transform": (int,)}
_ONLY_VALUES = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True,)}


def refuse_unsupported(config: Mapping[str, Any], *, trained: bool) -> None:
    """Refuses every option in use that we do not implement, those of later PEFT releases included."""
    _check_types(config)
    allowed: dict[str, tuple] = dict(_ONLY_VALUES)
    harmless = _HONOURED | _INERT
    if trained:
        harmless |= _INERT_ONCE_TRAINED
        # A trained adapter's initialisation matters only if it changed the base weights (PiSSA, OLoRA, LoftQ, ...).
        allowed["init_lora_weights"] = (True, False, "gaussian", "eva", "orthogonal")
    refused = [
        f"{key}={value!r}"
        for key, value in config.items()
        if (value not in allowed[key] if key in allowed else value and key not in harmless)
    ]
    if refused:
        raise UserError(f"lora_bridge cannot honour these LoraConfig options: {', '.join(refused)}. Use PEFT for them.")


def plan_for(config: Mapping[str, Any], projection: Projection) -> FactorPlan:
    """Returns the rank, scale and dropout that PEFT would give `projection`."""
    return plan_named(config, pattern_name(config, projection.name) if projection.is_module else peft_name(projection))


def plan_named(config: Mapping[str, Any], name: str) -> FactorPlan:
    """Returns the rank, scale and dropout for `name`, after `rank_pattern`, `alpha_pattern` and rsLoRA."""
    rank = _by_pattern(config.get("rank_pattern"), name, config.get("r", 8))
    alpha = _by_pattern(config.get("alpha_pattern"), name, config.get("lora_alpha", 8))
    checked = LoraSpec(rank=rank, alpha=alpha, dropout=config.get("lora_dropout") or 0.0)
    return FactorPlan(rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank), checked.dropout)


def plan_from_config(config: Mapping[str, Any], projections: Sequence[Projection]) -> dict[str, FactorPlan]:
    """Returns the plans that a `LoraConfig` asks for on a model that has no adapter yet."""
    refuse_unsupported(config, trained=False)
    targets = _rules(config.get("target_modules"), projections)
    targets += [name.removesuffix(".weight") for name in config.get("target_parameters") or ()]
    if not targets:
        raise UserError("The LoraConfig names no target_modules or target_parameters. Try target_modules='all-linear'.")
    selected = select_projections(targets, _rules(config.get("exclude_modules"), projections), projections)
    if (layers := config.get("layers_to_transform")) not in (None, []):
        wanted = {layers} if isinstance(layers, int) else set(layers)
        if missing := wanted - {_layer_index(projection.name) for projection in selected}:
            raise UserError(f"layers_to_transform names layers with no target in them: {sorted(missing)}.")
        selected = [projection for projection in selected if _layer_index(projection.name) in wanted]
    return {projection.name: plan_for(config, projection) for projection in selected}


def peft_name(projection: Projection) -> str:
    """Returns the name that PEFT matches targets and patterns against: the module's, or the bare parameter's."""
    return projection.name if projection.is_module or projection.num_experts else f"{projection.name}.weight"


def pattern_name(config: Mapping[str, Any], module: str) -> str:
    """Returns the name that rank and alpha patterns must match: `module`, or its weight if that is the target."""
    return f"{module}.weight" if _is_listed(config.get("target_parameters"), f"{module}.weight") else module


def written_by_peft(config: Mapping[str, Any]) -> bool:
    """Says whether PEFT itself wrote the config. Megatron-Bridge and miles leave most of its fields out."""
    return "peft_version" in config or "megatron_core" in config


def targets_parameter(config: Mapping[str, Any], projection: Projection) -> bool:
    """Says whether `target_parameters` lists `projection`."""
    name = projection.name if projection.num_experts else f"{projection.name}.weight"
    return _is_listed(config.get("target_parameters"), name)


def is_targeted(config: Mapping[str, Any], projection: Projection) -> bool:
    """Says whether PEFT's plain rules, without its renamings for transformers 4, put an adapter on `projection`."""
    if projection.spans_vocabulary and config.get("target_modules") == "all-linear":
        return False
    return targets_parameter(config, projection) or (projection.is_module and targets_module(config, projection.name))


def targets_module(config: Mapping[str, Any], name: str) -> bool:
    """Says whether `target_modules` selects the module `name`, given the exclusions and the chosen layers."""
    targets = config.get("target_modules")
    layers = config.get("layers_to_transform")
    if _is_listed(config.get("exclude_modules"), name):
        return False
    if isinstance(targets, str):
        return targets == "all-linear" or _fullmatch(targets, name)
    in_layers = layers in (None, []) or _layer_index(name) in ([layers] if isinstance(layers, int) else layers)
    return name in (targets or ()) or (in_layers and _is_listed(targets, name))


def _is_listed(names: str | Sequence[str] | None, name: str) -> bool:
    if isinstance(names, str):
        return _fullmatch(names, name)
    return f".{name}".endswith(tuple(f".{suffix}" for suffix in names or ()))


def _check_types(config: Mapping[str, Any]) -> None:
    for key, types in _TYPES.items():
        value = config.get(key)
        if value is None and (key not in config or key not in ("r", "lora_alpha")):
            continue
        items = value.values() if isinstance(value, dict) else value if isinstance(value, _NAMES) else ()
        if not isinstance(value, types) or not all(isinstance(item, _ITEM_TYPES.get(key, str)) for item in items):
            raise UserError(f"The LoraConfig's {key} cannot be {value!r:.80}: that is the wrong type of value.")


def _rules(modules: str | Sequence[str] | None, projections: Sequence[Projection]) -> list[str]:
    """Translates `target_modules` or `exclude_modules` into the rules that `LoraSpec` takes."""
    if not isinstance(modules, str):
        return sorted(modules or ())
    if modules == "all-linear":
        return [modules]
    # PEFT reads any other single string as a regular expression over whole names.
    names = [projection.name for projection in projections if _fullmatch(modules, projection.name)]
    return names or [modules]


def _by_pattern(patterns: Mapping[str, Any] | None, name: str, default: Any) -> Any:
    patterns = patterns or {}
    # Megatron-Bridge lists every expert by name. Trying each of those as a pattern on each name would take hours.
    if len(patterns) > 1000 and name in patterns:
        return patterns[name]
    return next((value for key, value in patterns.items() if _fullmatch(rf"(.*\.)?({key})", name)), default)


def _fullmatch(pattern: str, name: str) -> bool:
    return _compiled(pattern).fullmatch(name) is not None


@lru_cache(maxsize=2**17)
def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise UserError(f"The LoraConfig holds a bad regular expression, {pattern!r}: {error}.") from None


def _layer_index(name: str) -> int | None:
    found = re.search(r"\.(\d+)\.", name)
    return int(found[1]) if found else None
