"""Qwen3.5-MoE: the layers of dense Qwen3.5, with experts and one gated shared expert in place of each MLP."""

from lora_bridge.families.family import Family
from lora_bridge.families.qwen3_5 import QWEN3_5

QWEN3_5_MOE = Family(
    model_type="qwen3_5_moe",
    aliases=("qwen3_5_moe_text",),
    trains_on_megatron=True,
    megatron_markers={"attention_output_gate": True, "is_hybrid_model": True, "moe_shared_expert_gate": True},
    delta_net_inputs=QWEN3_5.delta_net_inputs,
    megatron_unsupported_reason=QWEN3_5.megatron_unsupported_reason,
)
