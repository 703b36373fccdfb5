"""PEFT's adapter folder, which is also ours.

PEFT flattens fused experts: A to [E * R, I] with the expert outermost, but B to [O, R * E] with the expert innermost.
Shapes: E experts, R rank, I input features, O output features.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights, Factors
from lora_bridge.errors import UserError
from lora_bridge.formats.peft_config import peft_name, plan_for, refuse_unsupported
from lora_bridge.formats.staging import staged_folder
from lora_bridge.spec import Projection

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
# What PEFT's format cannot say rides in the weights file's metadata, under this key.
_METADATA_KEY = "lora_bridge"
_FORMAT_VERSION = 1
# The first PEFT release that reads fused experts of either orientation as they are written here.
_PEFT_VERSION = "0.19.1"


def write_peft(weights: AdapterWeights, folder: Path, base_model: str | None) -> None:
    tensors = {}
    for name, prefix in _key_prefixes(factors.projection for factors in weights.values()).items():
        a, b = _flatten(weights[name])
        tensors[f"{prefix}.lora_A.weight"], tensors[f"{prefix}.lora_B.weight"] = a.contiguous(), b.contiguous()
    plans = {
        name: {"dropout": plan.dropout, "shared_a": plan.shared_a, "shared_b": plan.shared_b}
        for name, factors in weights.items()
        if (plan := factors.plan).dropout or plan.shared_a or plan.shared_b
    }
    metadata = {"format": "pt", _METADATA_KEY: json.dumps({"version": _FORMAT_VERSION, "plans": plans})}
    with staged_folder(folder) as staging:
        save_file(tensors, staging / WEIGHTS_FILE, metadata)
        (staging / CONFIG_FILE).write_text(json.dumps(_config(weights, base_model), indent=2) + "\n")


def read_peft(folder: Path, projections: Sequence[Projection]) -> AdapterWeights:
    """The adapter in `folder`, for a model with these projections. Every key is used, or this raises."""
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        with safe_open(folder / WEIGHTS_FILE, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a mapping)
            extras = json.loads((file.metadata() or {}).get(_METADATA_KEY, '{"version": 1, "plans": {}}'))
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot read the adapter in {folder} ({CONFIG_FILE} and {WEIGHTS_FILE}): {error}") from None
    if extras["version"] > _FORMAT_VERSION:
        raise UserError(f"The adapter in {folder} was written by a newer lora_bridge. Upgrade to read it.")
    refuse_unsupported(config, trained=True)

    weights = {}
    adapted = [projection for projection in projections if _is_adapted(projection, config, tensors)]
    prefixes = _key_prefixes(adapted)
    for projection in adapted:
        plan = replace(plan_for(config, projection), **extras["plans"].get(projection.name, {}))
        copies = max(projection.num_experts, 1)
        prefix = prefixes[projection.name]
        a = _take(tensors, f"{prefix}.lora_A.weight", (copies * plan.rank, projection.in_features))
        b = _take(tensors, f"{prefix}.lora_B.weight", (projection.out_features, plan.rank * copies))
        if projection.num_experts:
            a, b = a.unflatten(0, (copies, -1)), b.unflatten(1, (-1, copies)).permute(2, 0, 1)
            a, b = a[:1] if plan.shared_a else a, b[:1] if plan.shared_b else b
        weights[projection.name] = Factors(projection, plan, a, b)
    if tensors or not weights:
        raise UserError(
            f"The adapter in {folder} does not fit this model: {len(tensors)} of its tensors match no projection "
            f"({', '.join(list(tensors)[:3]) or 'it is empty'})."
        )
    return weights


def _is_adapted(projection: Projection, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bool:
    if not projection.num_experts:
        return f"base_model.model.{projection.name}.lora_A.weight" in tensors
    return any(f".{projection.name}".endswith(f".{target}") for target in config.get("target_parameters") or ())


def _take(tensors: dict[str, Tensor], key: str, shape: tuple[int, int]) -> Tensor:
    if key not in tensors:
        raise UserError(f"The adapter lacks {key}.")
    tensor = tensors.pop(key).float()
    if tensor.shape != shape:
        raise UserError(f"{key} is {list(tensor.shape)}, but this model and the adapter's rank need {list(shape)}.")
    if not tensor.isfinite().all():
        raise UserError(f"{key} holds values that are not finite.")
    return tensor


def _key_prefixes(projections: Iterable[Projection]) -> dict[str, str]:
    """Expert keys do not name their parameter. PEFT wraps the module once per target, down_proj outermost."""
    by_name = {projection.name: projection for projection in projections}
    prefixes = {}
    for name, projection in by_name.items():
        module = name.rpartition(".")[0] if projection.num_experts else name
        is_inner = projection.num_experts and projection.leaf != "down_proj" and f"{module}.down_proj" in by_name
        prefixes[name] = f"base_model.model.{module}{'.base_layer' if is_inner else ''}"
    return prefixes


def _flatten(factors: Factors) -> tuple[Tensor, Tensor]:
    if not factors.projection.num_experts:
        return factors.a, factors.b
    return factors.per_expert("a").flatten(0, 1), factors.per_expert("b").permute(1, 2, 0).flatten(1)


def _config(weights: AdapterWeights, base_model: str | None) -> dict[str, Any]:
    # Alpha is derived from the scale, so that rsLoRA and mixed ranks need nothing more of a reader.
    sizes = {
        re.escape(peft_name(factors.projection)): (factors.plan.rank, _alpha(factors.plan.scale * factors.plan.rank))
        for factors in weights.values()
    }
    rank, alpha = Counter(sizes.values()).most_common(1)[0][0]
    projections = [factors.projection for factors in weights.values()]
    return {
        "peft_type": "LORA",
        "peft_version": _PEFT_VERSION,
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,  # PEFT refuses dropout beside target_parameters
        "bias": "none",
        "target_modules": [projection.name for projection in projections if projection.is_module],
        "target_parameters": [peft_name(projection) for projection in projections if not projection.is_module] or None,
        "rank_pattern": {name: size[0] for name, size in sizes.items() if size[0] != rank},
        "alpha_pattern": {name: size[1] for name, size in sizes.items() if size[1] != alpha},
    }


def _alpha(value: float) -> int | float:
    return round(value) if abs(value - round(value)) < 1e-9 else value
