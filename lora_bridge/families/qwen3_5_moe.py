"""Qwen3.5-MoE: the layers of dense Qwen3.5, with experts and one gated shared expert in place of each MLP."""

from lora_bridge.families.family import Family

QWEN3_5_MOE = Family(
    model_type="qwen3_5_moe",
    aliases=("qwen3_5_moe_text",),
)
