"""Qwen3-Next: like Qwen3.5-MoE, but with no vision tower, and with DeltaNet's inputs fused into two layers."""

from typing import Any

from lora_bridge.families.family import DeltaNetInputs, Family, ServerSupport
from lora_bridge.families.qwen3_5 import QWEN3_5
from lora_bridge.families.servers import SGLANG_PLAIN_SIZES


def _megatron_unsupported_reason(config: Any) -> str | None:
    if config.mlp_only_layers or config.decoder_sparse_step != 1:
        return "Megatron-Bridge gives every layer experts, and this config has layers with a dense MLP"
    if config.attention_bias:
        return "Megatron-Bridge builds its attention without biases, and this config has attention_bias=True"
    return None


QWEN3_NEXT = Family(
    model_type="qwen3_next",
    trains_on_megatron=True,
    # Qwen3.5 has the same layers, but in a hybrid model or, in older releases of Bridge, with multimodal RoPE.
    megatron_markers={
        "attention_output_gate": True,
        "moe_shared_expert_gate": True,
        "is_hybrid_model": False,
        "mrope_section": None,
    },
    delta_net_inputs=DeltaNetInputs(projections={"in_proj_qkvz": "qkvz", "in_proj_ba": "ba"}, by_key_head=True),
    megatron_unsupported_reason=_megatron_unsupported_reason,
    miniature_overrides=QWEN3_5.miniature_overrides,
    has_attention_gate=True,
    vllm=ServerSupport(moe_blocks=True),
    sglang=SGLANG_PLAIN_SIZES,
)
