"""The names that families share: those in older checkpoints, and Megatron's for each Hugging Face projection."""

import re
from dataclasses import dataclass
from typing import Literal

Half = Literal["gate", "up"]

# transformers 4, published checkpoints and vLLM spell an MoE block in several ways. These rules apply to every family,
# because relatives that have no record (PhiMoE, GraniteMoeShared) use the same spellings as those that have one.
COMMON_RENAMES = (
    # A multimodal model's language model has one of three prefixes, by the class that loads it and by its age.
    (r"^(model\.language_model|language_model\.model)\.", "model."),
    (r"^language_model\.lm_head$", "lm_head"),
    (r"\.block_sparse_moe\.input_linear$", ".mlp.experts.gate_up_proj"),
    (r"\.block_sparse_moe\.output_linear$", ".mlp.experts.down_proj"),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.router(\.layer)?$", ".mlp.gate"),
)
# For each name of one expert's matrix: the fused projection that holds it, and which half of that it is.
FUSED_EXPERT_PARTS: dict[str, tuple[str, Half | None]] = {
    "gate_proj": ("gate_up_proj", "gate"),
    "w1": ("gate_up_proj", "gate"),
    "up_proj": ("gate_up_proj", "up"),
    "w3": ("gate_up_proj", "up"),
    "w2": ("down_proj", None),
}


@dataclass(frozen=True)
class MegatronLinear:
    """One of Megatron's linear layers: the dimension that TP splits, and the projections that it can compute."""

    split: Literal["out", "in"]
    projections: tuple[str, ...]


MEGATRON_LINEARS = {
    "linear_qkv": MegatronLinear("out", ("q_proj", "k_proj", "v_proj", "qkv_proj")),
    "linear_proj": MegatronLinear("in", ("o_proj",)),
    "linear_fc1": MegatronLinear("out", ("gate_proj", "up_proj", "gate_up_proj")),
    "linear_fc2": MegatronLinear("in", ("down_proj",)),
    # Multi-head latent attention. Every rank usually holds the whole of the two down projections.
    "linear_q_proj": MegatronLinear("out", ("q_proj",)),
    "linear_q_down_proj": MegatronLinear("out", ("q_a_proj",)),
    "linear_q_up_proj": MegatronLinear("out", ("q_b_proj",)),
    "linear_kv_down_proj": MegatronLinear("out", ("kv_a_proj_with_mqa",)),
    "linear_kv_up_proj": MegatronLinear("out", ("kv_b_proj",)),
    # Gated DeltaNet.
    "in_proj": MegatronLinear(
        "out", ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "in_proj_qkvz", "in_proj_ba")
    ),
    "out_proj": MegatronLinear("in", ("out_proj",)),
}
# Megatron-Bridge's CanonicalLoRA has a target name for each part of a fused layer.
_CANONICAL_TARGETS = {
    "q_proj": "linear_q",
    "k_proj": "linear_k",
    "v_proj": "linear_v",
    "gate_proj": "linear_fc1_gate",
    "up_proj": "linear_fc1_up",
}
_MEGATRON_BLOCKS = {
    "self_attn": "self_attention",
    "linear_attn": "self_attention",
    "block_sparse_moe": "mlp",
    "shared_expert": "shared_experts",
}


def megatron_paths(name: str, *, is_router: bool) -> list[str]:
    """Returns Megatron's paths for the projection `name`: its layer's first, then CanonicalLoRA's, if there is one."""
    parent, _, leaf = name.rpartition(".")
    parent = re.sub(r"^.*?\blayers\.", "decoder.layers.", parent)
    parent = ".".join(_MEGATRON_BLOCKS.get(part, part) for part in parent.split("."))
    if is_router:
        return [f"{parent}.router"]
    leaves = [megatron_leaf for megatron_leaf, linear in MEGATRON_LINEARS.items() if leaf in linear.projections]
    if leaf in _CANONICAL_TARGETS:
        leaves.append(_CANONICAL_TARGETS[leaf])
    return [f"{parent}.{megatron_leaf}" for megatron_leaf in leaves]


def huggingface_block(megatron_block: str, *, has_shared_expert_gate: bool) -> str | None:
    """Returns the Hugging Face name of a module inside a Megatron transformer layer, or None if it is not known."""
    return {
        "self_attention": "self_attn",
        "mlp": "mlp",
        "mlp.experts": "mlp.experts",
        "mlp.experts.local_experts.0": "mlp.experts",
        # Qwen's one gated shared expert is singular. The ungated ones of DeepSeek and GLM are plural.
        "mlp.shared_experts": "mlp.shared_expert" if has_shared_expert_gate else "mlp.shared_experts",
    }.get(megatron_block)
