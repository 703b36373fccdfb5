"""Writes an adapter in PEFT's format, which is also the format of our own saves and checkpoints.

PEFT flattens fused experts: A to [E * R, I] with the expert outermost, but B to [O, R * E] with the expert innermost.
Shapes: E experts, R rank, I input features, O output features.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights, Factors
from lora_bridge.formats.files import StoredAdapter, write_files
from lora_bridge.formats.names import parent_of
from lora_bridge.formats.peft_config import peft_name
from lora_bridge.formats.replacing import staged_adapter
from lora_bridge.formats.reshaping import alpha_for
from lora_bridge.spec import Projection, is_moe

KEY_PREFIX = "base_model.model."
# The first PEFT release that reads fused experts of either orientation as they are written here.
_PEFT_VERSION = "0.19.1"
# On an MoE model, PEFT 0.21 takes every target module with one of these names to mean the experts.
_REWRITTEN_LEAVES = ("gate_proj", "up_proj", "down_proj", "gate", "w1", "w2", "w3")


def write_peft(weights: AdapterWeights, folder: Path, base_model: str | None, *, moe_model: bool = False) -> None:
    """Writes `weights` to `folder`, where PEFT can load them.

    PEFT needs the dense MLP layers of an MoE model to be targeted in another way than those of a dense model. Pass
    `moe_model` for such a model, since an adapter that targets no MoE block does not show it.
    """
    with staged_adapter(folder) as staging:
        write_files(peft_adapter(weights, base_model, moe_model=moe_model), staging)


def peft_adapter(weights: AdapterWeights, base_model: str | None, *, moe_model: bool) -> StoredAdapter:
    """Returns what `write_peft` writes: the tensors, PEFT's config and our metadata."""
    projections = [factors.projection for factors in weights.values()]
    moe_model = moe_model or is_moe(projections)
    parameters = {
        p.name: f"{p.name}.weight" if p.is_module else peft_name(p)
        for p in projections
        if not p.is_module or (moe_model and p.leaf in _REWRITTEN_LEAVES)
    }
    # Alpha is derived from the scale, so that rsLoRA and mixed ranks need nothing more of a reader.
    sizes = {
        re.escape(parameters.get(name, name)): (f.plan.rank, alpha_for(f.plan.scale, f.plan.rank))
        for name, f in weights.items()
    }
    rank, alpha = Counter(sizes.values()).most_common(1)[0][0]
    config = base_config(rank, alpha, base_model) | {
        "peft_version": _PEFT_VERSION,
        "target_modules": [name for name in weights if name not in parameters],
        "target_parameters": list(parameters.values()) or None,
        "rank_pattern": {name: size[0] for name, size in sizes.items() if size[0] != rank},
        "alpha_pattern": {name: size[1] for name, size in sizes.items() if size[1] != alpha},
    }
    if any(projection.is_transposed for projection in projections):
        config["fan_in_fan_out"] = True
    metadata = {"format": "peft", "plans": {name: asdict(factors.plan) for name, factors in weights.items()}}
    return StoredAdapter(peft_tensors(weights), config, metadata)


def peft_tensors(weights: AdapterWeights) -> dict[str, Tensor]:
    """Returns the factors under PEFT's keys, with experts flattened."""
    tensors: dict[str, Tensor] = {}
    for name, module in _key_modules(factors.projection for factors in weights.values()).items():
        a, b = _flatten(weights[name])
        if weights[name].projection.role == "embeddings":
            tensors[f"{KEY_PREFIX}{module}.lora_embedding_A"] = a.detach()
            tensors[f"{KEY_PREFIX}{module}.lora_embedding_B"] = b.detach()
        else:
            tensors |= factor_pair(module, a, b)
    return tensors


def factor_pair(module: str, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    """Returns one module's A and B under the two keys that every consumer expects."""
    return {f"{KEY_PREFIX}{module}.lora_A.weight": a.detach(), f"{KEY_PREFIX}{module}.lora_B.weight": b.detach()}


def base_config(rank: int, alpha: float, base_model: str | None) -> dict[str, Any]:
    """Returns the fields of adapter_config.json that every export has."""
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


def _key_modules(projections: Iterable[Projection]) -> dict[str, str]:
    """Returns, for each projection, the module name that its keys carry.

    The keys of experts name their module and not the projection. PEFT wraps that module once for each target, with
    down_proj outermost, so the other projection ends up under `base_layer`.
    """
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
    a_ERI, b_EOR = factors.per_expert("a"), factors.per_expert("b")
    if factors.projection.family.peft_swaps_experts:
        a_ERI, b_EOR = b_EOR.mT, a_ERI.mT
    return a_ERI.flatten(0, 1), b_EOR.flatten(1).T.contiguous().view(b_EOR.shape[1], -1)
