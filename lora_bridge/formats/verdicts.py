"""Whether a consumer would apply an adapter file as it was trained, by that consumer's own loading rules.

scripts/check_consumers.py holds these rules against the servers' code.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.errors import UserError
from lora_bridge.formats.export import Format
from lora_bridge.formats.files import StoredAdapter
from lora_bridge.formats.fused import Packing, detect_packing
from lora_bridge.formats.keys import Entry, some_of, sort_keys
from lora_bridge.formats.names import Places, interleaves_gate_and_up, parent_of
from lora_bridge.formats.peft import KEY_PREFIX
from lora_bridge.formats.peft_config import is_targeted, pattern_name, plan_named, targets_module
from lora_bridge.formats.reading import interpret
from lora_bridge.formats.serving import VLLM_MAX_RANK, unsupported_reason, vllm_expert_leaves, vllm_name
from lora_bridge.spec import FactorPlan, Projection

_SGLANG_FUSED = {"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj"}
_SGLANG_FUSED |= dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")
# A leaf, and those without which SGLang fails on it or skips it.
_SGLANG_NEEDS = {
    "q_proj": ("v_proj",),
    "k_proj": ("q_proj", "v_proj"),
    "v_proj": ("q_proj",),
    "up_proj": ("gate_proj",),
}


@dataclass
class Verdict:
    """`weights` is None if we cannot read the adapter ourselves. `convertible`: an export would mend something."""

    weights: AdapterWeights | None
    problems: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    convertible: bool = False


@dataclass(frozen=True)
class _File:
    adapter: StoredAdapter
    entries: list[Entry]
    modules: set[str]
    packing: Packing
    config: Any  # the base model's


def judge(adapter: StoredAdapter, consumer: Format, projections: Sequence[Projection], config: Any) -> Verdict:
    try:
        weights = interpret(adapter, projections, config.model_type)
    except UserError as error:
        return Verdict(None, [str(error)])
    entries, _ = sort_keys(adapter, Places(projections))
    packing = detect_packing(adapter, entries, config.model_type)
    file = _File(adapter, entries, {entry.module for entry in entries}, packing, config)
    fault_of = {"peft": _peft_fault, "vllm": _vllm_fault, "sglang": _sglang_fault}[consumer]
    faults, unservable = defaultdict(list), defaultdict(list)
    for entry in entries:
        if consumer != "peft" and (reason := unsupported_reason(consumer, entry.place.projection, config)):
            unservable[reason].append(entry.key)
        elif reason := fault_of(entry, file):
            faults[reason].append(entry.key)
    problems = [f"{some_of(keys)}: {reason}." for reason, keys in faults.items()]
    problems += [f"{some_of(keys)}: {reason}. Use `lora-bridge merge`." for reason, keys in unservable.items()]
    idle = [name for name, factors in weights.items() if not (factors.a.any() and factors.b.any())]
    # Zero on both sides is how exporters fill a fused layer. Zero on one side is a projection that never trained.
    untrained = [name for name in idle if weights[name].a.any() or weights[name].b.any()]
    if untrained or len(idle) == len(weights):
        problems.append(f"{some_of(untrained or idle)}: a factor is all zero, so the adapter changes nothing there.")
    return Verdict(weights, problems, list(_remarks(consumer, file)), bool(faults) and not unservable)


def _peft_fault(entry: Entry, file: _File) -> str | None:
    config, projection = file.adapter.config, entry.place.projection
    if not entry.key.startswith(KEY_PREFIX):
        return f"PEFT ignores keys that do not start with {KEY_PREFIX!r}"
    if entry.layout == "stacked":
        return "PEFT ignores experts that are stacked along a third axis"
    if entry.layout == "fused" and file.packing != Packing():
        return "these experts are packed in another way than PEFT reads from 0.19.1 on"
    if entry.layout == "fused" or entry.module == projection.name:
        is_renamed_router = projection.leaf == "gate" and targets_module(config, entry.module)
        return None if is_targeted(config, projection) or is_renamed_router else "the config does not target this"
    # What is left has the names of transformers 4, which PEFT converts for some families.
    if file.config.model_type in ("gpt_oss", "granitemoe") or entry.module.endswith(".gate_up_proj"):
        return "PEFT has no layer of this name in this model, and ignores it"
    return None if targets_module(config, entry.module) else "the config does not target this"


def _vllm_fault(entry: Entry, file: _File) -> str | None:
    place, model_type = entry.place, file.config.model_type
    config = file.adapter.config
    if not {"r", "lora_alpha", "target_modules"} <= config.keys() or config["r"] > VLLM_MAX_RANK:
        return f"vLLM needs lora_alpha, target_modules and an r of at most {VLLM_MAX_RANK} in the config"
    name, leaves = vllm_name(place.projection, model_type), vllm_expert_leaves(model_type)
    if entry.layout == "dense":
        return None if entry.module == name else "vLLM has another name for this layer"
    block = parent_of(name)
    if leaves is None:
        if entry.layout != "fused":
            return "vLLM reads this model's experts only as PEFT's fused pairs"
        if file.packing != Packing():
            return "these experts are packed in another way than vLLM reads"
        wanted = {block, f"{block}.base_layer"}
    else:
        if entry.layout != "single":
            return "by default vLLM reads this model's experts only as separate matrices"
        wanted = {f"{block}.{place.expert}.{leaf}" for leaf in leaves}
        if entry.module not in wanted:
            return f"vLLM's names for these experts end in {block.rsplit('.', 2)[1]}.experts.N.{'|'.join(leaves)}"
    return None if wanted <= file.modules else "vLLM needs gate, up and down together"


def _sglang_fault(entry: Entry, file: _File) -> str | None:
    config, place = file.adapter.config, entry.place
    if entry.layout == "fused":
        return "SGLang ignores PEFT's fused experts, whose keys name no projection"
    parent, _, leaf = entry.module.rpartition(".")
    if place.half == "up":
        if f"{parent}.{'w1' if leaf == 'w3' else 'gate_proj'}" not in file.modules:
            return "SGLang needs gate_proj beside this"
    elif absent := [other for other in _SGLANG_NEEDS.get(leaf, ()) if f"{parent}.{other}" not in file.modules]:
        return f"SGLang needs {' and '.join(absent)} beside this"
    targets = config.get("target_modules")
    if targets is None or (isinstance(targets, str) and targets not in ("all", "all-linear")):
        return "SGLang takes target_modules only as a list or 'all-linear'"
    if not isinstance(targets, str):
        wrapped = {_SGLANG_FUSED.get(last := target.rpartition(".")[2], last) for target in targets}
        needed = {"gate_up_proj", "down_proj"} if place.projection.num_experts else {_SGLANG_FUSED.get(leaf, leaf)}
        if not needed <= wrapped:
            return f"SGLang ignores this unless target_modules names {' and '.join(sorted(needed))}"
    if "r" not in config or "lora_alpha" not in config:
        return "SGLang needs r and lora_alpha in the config"
    return _size_fault(plan_named(config, pattern_name(config, entry.module)), config["r"], config["lora_alpha"])


def _size_fault(trained: FactorPlan, rank: int, alpha: float) -> str | None:
    if trained.rank != rank:
        return f"SGLang knows one rank, {rank}, but this has {trained.rank}"
    if not math.isclose(trained.scale, alpha / rank, rel_tol=1e-6):
        return f"SGLang would scale this by {alpha / rank:g}, not by {trained.scale:g}"
    return None


def _remarks(consumer: Format, file: _File) -> Iterator[str]:
    config, model_type, entries = file.adapter.config, file.config.model_type, file.entries
    if consumer == "peft" and any(entry.layout == "single" for entry in entries):
        yield "PEFT has to convert these per-expert keys, which its releases do differently."
    if consumer == "vllm" and not file.adapter.notes and (config.get("rank_pattern") or config.get("alpha_pattern")):
        yield "A vLLM that does not read rank_pattern and alpha_pattern would use the wrong scale. 0.35 reads them."
    if consumer == "vllm" and model_type == "gpt_oss" and any(e.place.projection.role == "router" for e in entries):
        yield "On ROCm, vLLM multiplies by gpt-oss's router weight directly, and skips the router's adapter."
    if interleaves_gate_and_up(model_type) and not file.adapter.notes and any(e.layout == "stacked" for e in entries):
        yield "Stacked experts are taken to hold all gate rows first. The file cannot show whether they do."
    if consumer == "sglang" and any(e.layout == "stacked" and len(file.adapter.tensors[e.key]) == 1 for e in entries):
        yield "Unless SGLang starts with this adapter, it needs --experts-shared-outer-loras."
