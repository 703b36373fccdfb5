"""The adapter as vLLM and SGLang read it: their names and row order, one scale, and no half of a fused layer missing.

Shapes: E experts, R rank, I input features, O output features.
"""

from collections import Counter
from dataclasses import asdict, replace
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights, Factors
from lora_bridge.errors import UserError
from lora_bridge.formats.files import StoredAdapter
from lora_bridge.formats.names import interleaves_gate_and_up, join_gate_up, parent_of, split_gate_up
from lora_bridge.formats.peft import base_config, is_in_moe_block, pair, peft_tensors, tidy
from lora_bridge.spec import FactorPlan, Projection, layer_pattern

Server = Literal["vllm", "sglang"]
SERVER_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
# Each server names the parts of an MoE block model by model. These are the ones whose loading has been checked.
MOE_MODEL_TYPES = ("gpt_oss", "qwen3_moe", "mixtral", "granitemoe")

_QKV, _GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_SGLANG_LEAVES = (*_QKV, *_GATE_UP, "qkv_proj", "o_proj", "gate_up_proj", "down_proj")
VLLM_MAX_RANK = 512


def unsupported_reason(server: Server, projection: Projection, config: Any) -> str | None:
    """Why `server` cannot be trusted to adapt `projection`, under whatever name."""
    if server == "sglang" and projection.role == "router":
        return "it does not adapt routers"
    if is_in_moe_block(projection) and config.model_type not in MOE_MODEL_TYPES:
        return f"its names for a {config.model_type} MoE block are unchecked (checked: {', '.join(MOE_MODEL_TYPES)})"
    if server == "sglang" and projection.leaf not in _SGLANG_LEAVES:
        return f"only these layers are known to load there: {', '.join(_SGLANG_LEAVES)}"
    if server == "sglang" and projection.role == "mlp" and config.model_type == "qwen3_moe":
        return "it builds this model without its dense layers"
    is_dense_half = projection.role == "mlp" and projection.leaf in _GATE_UP
    if server == "vllm" and is_dense_half and config.model_type == "qwen3_moe" and not config.mlp_only_layers:
        return "it adapts this model's dense gate and up only if the model's config lists mlp_only_layers"
    return None


def vllm_name(projection: Projection, model_type: str) -> str:
    if model_type not in ("mixtral", "granitemoe"):
        return projection.name
    name = projection.name.replace(".mlp.", ".block_sparse_moe.")
    return f"{parent_of(name)}.gate" if projection.role == "router" else name


def vllm_expert_leaves(model_type: str) -> tuple[str, str, str] | None:
    """Its names for one expert's gate, up and down. None where it reads PEFT's fused pairs."""
    if model_type == "gpt_oss":
        return None
    return ("w1", "w3", "w2") if model_type == "mixtral" else ("gate_proj", "up_proj", "down_proj")


def serving_adapter(
    weights: AdapterWeights,
    server: Server,
    config: Any,
    base_model: str | None,
    *,
    rank: int | None = None,
    alpha: float | None = None,
    shared_outer: bool = False,
) -> StoredAdapter:
    _refuse_unservable(weights, server, config)
    single_rank = server == "sglang" or rank is not None
    rank, alpha = common_size(weights, rank, alpha)
    if server == "vllm" and rank > VLLM_MAX_RANK:
        raise UserError(f"vLLM serves ranks up to {VLLM_MAX_RANK}, not {rank}. Use `lora-bridge merge`.")
    # Experts are most of the file and often have the smaller rank. vLLM takes them unpadded.
    expert_ranks = [factors.plan.rank for factors in weights.values() if factors.projection.num_experts]
    expert_rank = rank if single_rank else max(expert_ranks, default=rank)
    fillers = _fillers(weights, server, config)
    served = {
        name: resized(factors, expert_rank if factors.projection.num_experts else rank, alpha / rank)
        for name, factors in (weights | fillers).items()
    }

    leaves = {factors.projection.leaf for factors in served.values()}
    adapter_config = base_config(rank, alpha, base_model) | {"target_modules": sorted(leaves)}
    if expert_rank != rank:
        # The ratio stays the same, for releases that do not read the patterns.
        adapter_config["rank_pattern"] = {r"experts\..*": expert_rank}
        adapter_config["alpha_pattern"] = {r"experts\..*": tidy(alpha / rank * expert_rank)}
    if server == "vllm":
        tensors = _vllm_tensors(served, config.model_type)
    else:
        tensors = _sglang_tensors(served, config.model_type, shared_outer=shared_outer)
    plans = {name: asdict(served[name].plan) for name in weights}
    return StoredAdapter(tensors, adapter_config, {"format": server, "plans": plans, "fillers": list(fillers)})


def common_size(weights: AdapterWeights, rank: int | None, alpha: float | None) -> tuple[int, float]:
    """By default the largest rank, and the alpha that keeps the commonest scale."""
    widest = max(weights, key=lambda name: weights[name].plan.rank)
    if rank is None:
        rank = weights[widest].plan.rank
    if rank < weights[widest].plan.rank:
        raise UserError(f"The adapter has rank {weights[widest].plan.rank} at {widest}: raise the rank from {rank}.")
    if alpha is None:
        alpha = tidy(Counter(factors.plan.scale for factors in weights.values()).most_common(1)[0][0] * rank)
    return rank, alpha


def resized(factors: Factors, rank: int, scale: float) -> Factors:
    """The same update, at a rank that is no lower and at any scale."""
    spare, ratio = rank - factors.plan.rank, factors.plan.scale / scale
    a, b = factors.a, factors.b if ratio == 1 else factors.b * ratio
    if spare:
        a, b = F.pad(a, (0, 0, 0, spare)), F.pad(b, (0, spare))
    return Factors(factors.projection, replace(factors.plan, rank=rank, scale=scale), a, b)


def _refuse_unservable(weights: AdapterWeights, server: Server, config: Any) -> None:
    for name, factors in weights.items():
        if reason := unsupported_reason(server, factors.projection, config):
            raise UserError(
                f"Cannot export {layer_pattern(name)} for {SERVER_NAMES[server]}: {reason}. "
                "Serve the result of `lora-bridge merge`, or train without this target."
            )


def _fillers(weights: AdapterWeights, server: Server, config: Any) -> AdapterWeights:
    """Zero factors for the projections that the server fuses with an adapted one."""
    fillers = {}
    for factors in weights.values():
        if factors.projection.num_experts or server == "sglang":
            for projection in _fused_with(factors.projection, config):
                if projection.name not in weights:
                    experts = (1,) if projection.num_experts else ()
                    a = factors.a.new_zeros(*experts, 1, projection.in_features)
                    b = factors.a.new_zeros(*experts, projection.out_features, 1)
                    plan = FactorPlan(1, 1.0, shared_a=bool(experts), shared_b=bool(experts))
                    fillers[projection.name] = Factors(projection, plan, a, b)
    return fillers


def _fused_with(projection: Projection, config: Any) -> list[Projection]:
    wide, narrow = projection.out_features, projection.in_features
    if projection.num_experts:
        is_down = projection.leaf == "down_proj"
        sizes = {"gate_up_proj": (wide, 2 * narrow)} if is_down else {"down_proj": (wide // 2, narrow)}
    elif projection.leaf in _QKV:
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        key_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        heads = (config.num_attention_heads, key_heads, key_heads)
        sizes = {leaf: (narrow, count * head_size) for leaf, count in zip(_QKV, heads, strict=True)}
    else:
        sizes = dict.fromkeys(_GATE_UP, (narrow, wide)) if projection.leaf in _GATE_UP else {}
    parent = parent_of(projection.name)
    return [
        replace(projection, name=f"{parent}.{leaf}", in_features=i, out_features=o) for leaf, (i, o) in sizes.items()
    ]


def _vllm_tensors(weights: AdapterWeights, model_type: str) -> dict[str, Tensor]:
    if (leaves := vllm_expert_leaves(model_type)) is None:
        return peft_tensors(weights)
    tensors: dict[str, Tensor] = {}
    for factors in weights.values():
        name = vllm_name(factors.projection, model_type)
        if not factors.projection.num_experts:
            tensors |= pair(name, factors.a, factors.b)
            continue
        a_ERI, b_EOR = factors.per_expert("a"), factors.per_expert("b")
        if factors.projection.leaf == "down_proj":
            parts = {leaves[2]: b_EOR}
        else:
            parts = dict(zip(leaves[:2], split_gate_up(b_EOR, interleaved=False), strict=True))
        for leaf, part_EOR in parts.items():
            for expert, (a_RI, b_OR) in enumerate(zip(a_ERI, part_EOR, strict=True)):
                tensors |= pair(f"{parent_of(name)}.{expert}.{leaf}", a_RI, b_OR)
    return tensors


def _sglang_tensors(weights: AdapterWeights, model_type: str, *, shared_outer: bool) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, factors in weights.items():
        a, b = factors.a, factors.b
        if factors.projection.num_experts:
            is_down = factors.projection.leaf == "down_proj"
            if shared_outer and not (factors.plan.shared_b if is_down else factors.plan.shared_a):
                raise UserError(f"SGLang is set to share the outer factors, but each expert has its own at {name}.")
            # Unless the server is in its shared-outer mode, a stack of one would reach the first expert alone.
            a = a if shared_outer and not is_down else factors.per_expert("a")
            b = b if shared_outer and is_down else factors.per_expert("b")
            if not is_down and interleaves_gate_and_up(model_type):  # SGLang interleaves the rows itself
                b = join_gate_up(*split_gate_up(b, interleaved=True), interleaved=False)
        tensors |= pair(name, a, b)
    return tensors
