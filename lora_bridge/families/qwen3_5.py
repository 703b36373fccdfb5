"""The dense Qwen3.5 models: Gated DeltaNet in most layers, gated attention in the rest, and a vision tower."""

from typing import Any

from lora_bridge.families.family import DeltaNetInputs, Family, ServerSupport
from lora_bridge.families.servers import SGLANG_DELTA_NET_LAYERS, SGLANG_PLAIN_SIZES


def _megatron_unsupported_reason(config: Any) -> str | None:
    if config.attention_bias:
        return "Megatron-Bridge loads no biases for its attention, and this config has attention_bias=True"
    return None


QWEN3_5 = Family(
    model_type="qwen3_5",
    aliases=("qwen3_5_text",),
    trains_on_megatron=True,
    megatron_markers={"attention_output_gate": True, "is_hybrid_model": True, "num_moe_experts": None},
    delta_net_inputs=DeltaNetInputs(
        projections={"in_proj_qkv": "qkv", "in_proj_z": "z", "in_proj_b": "b", "in_proj_a": "a"}
    ),
    megatron_unsupported_reason=_megatron_unsupported_reason,
    # A random DeltaNet's outputs are near zero, and with a small epsilon their norm magnifies rounding at each layer.
    miniature_overrides=lambda values: {"rms_norm_eps": 1e-3},
    has_attention_gate=True,
    sglang=ServerSupport(more_layers=SGLANG_DELTA_NET_LAYERS, without_towers=SGLANG_PLAIN_SIZES),
)
