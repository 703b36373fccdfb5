"""Writing PEFT's adapter folder, which is also ours.

PEFT flattens fused experts: A to [E * R, I] with the expert outermost, but B to [O, R * E] with the expert innermost.
Shapes: E experts, R rank, I input features, O output features.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights, Factors
from lora_bridge.formats.files import StoredAdapter, write_files
from lora_bridge.formats.names import parent_of
from lora_bridge.formats.peft_config import peft_name
from lora_bridge.formats.staging import staged_folder
from lora_bridge.spec import Projection

KEY_PREFIX = "base_model.model."
# The first PEFT release that reads fused experts of either orientation as they are written here.
_PEFT_VERSION = "0.19.1"
# On an MoE model, PEFT 0.21 takes every target module with one of these names to mean the experts.
_REWRITTEN_LEAVES = ("gate_proj", "up_proj", "down_proj", "gate", "w1", "w2", "w3")


def write_peft(
    weights: AdapterWeights,
    folder: Path,
    base_model: str | None,
    *,
    moe_model: bool = False,
    revision: str | None = None,
) -> None:
    """`moe_model` matters only if the adapter does not show it, as when it has an MoE model's dense layers alone."""
    adapter = peft_adapter(weights, base_model, moe_model=moe_model)
    if revision is not None:
        adapter = replace(adapter, config=adapter.config | {"revision": revision})
    with staged_folder(folder) as staging:
        write_files(adapter, staging)


def peft_adapter(weights: AdapterWeights, base_model: str | None, *, moe_model: bool) -> StoredAdapter:
    projections = [factors.projection for factors in weights.values()]
    moe_model = moe_model or any(map(is_in_moe_block, projections))
    parameters = {
        p.name: f"{p.name}.weight" if p.is_module else peft_name(p)
        for p in projections
        if not p.is_module or (moe_model and p.leaf in _REWRITTEN_LEAVES)
    }
    # Alpha is derived from the scale, so that rsLoRA and mixed ranks need nothing more of a reader.
    sizes = {
        re.escape(parameters.get(name, name)): (factors.plan.rank, tidy(factors.plan.scale * factors.plan.rank))
        for name, factors in weights.items()
    }
    rank, alpha = Counter(sizes.values()).most_common(1)[0][0]
    config = base_config(rank, alpha, base_model) | {
        "peft_version": _PEFT_VERSION,
        "target_modules": [name for name in weights if name not in parameters],
        "target_parameters": list(parameters.values()) or None,
        "rank_pattern": {name: size[0] for name, size in sizes.items() if size[0] != rank},
        "alpha_pattern": {name: size[1] for name, size in sizes.items() if size[1] != alpha},
    }
    notes = {"format": "peft", "plans": {name: asdict(factors.plan) for name, factors in weights.items()}}
    return StoredAdapter(peft_tensors(weights), config, notes)


def peft_tensors(weights: AdapterWeights) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, module in _modules(factors.projection for factors in weights.values()).items():
        tensors |= pair(module, *_flatten(weights[name]))
    return tensors


def pair(module: str, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    return {f"{KEY_PREFIX}{module}.lora_A.weight": a.detach(), f"{KEY_PREFIX}{module}.lora_B.weight": b.detach()}


def base_config(rank: int, alpha: float, base_model: str | None) -> dict[str, Any]:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,  # PEFT refuses dropout beside target_parameters
        "bias": "none",
    }


def tidy(alpha: float) -> int | float:
    return round(alpha) if abs(alpha - round(alpha)) < 1e-12 * alpha else alpha


def is_in_moe_block(projection: Projection) -> bool:
    return projection.role in ("experts", "router") or ".shared_expert" in projection.name


def _modules(projections: Iterable[Projection]) -> dict[str, str]:
    """Expert keys do not name their parameter. PEFT wraps the module once per target, down_proj outermost."""
    by_name = {projection.name: projection for projection in projections}
    modules = {}
    for name, projection in by_name.items():
        module = parent_of(name) if projection.num_experts else name
        is_inner = projection.num_experts and projection.leaf != "down_proj" and f"{module}.down_proj" in by_name
        modules[name] = f"{module}.base_layer" if is_inner else module
    return modules


def _flatten(factors: Factors) -> tuple[Tensor, Tensor]:
    if not factors.projection.num_experts:
        return factors.a, factors.b
    b_EOR = factors.per_expert("b")
    return factors.per_expert("a").flatten(0, 1), b_EOR.flatten(1).T.contiguous().view(b_EOR.shape[1], -1)
