"""Qwen3-VL-MoE: Qwen3-MoE beside a vision tower. Its checkpoints hold the experts fused and transposed."""

from lora_bridge.families.family import Family, ServerSupport

QWEN3_VL_MOE = Family(
    model_type="qwen3_vl_moe",
    aliases=("qwen3_vl_moe_text",),
    per_expert_names=None,
    vllm=ServerSupport(moe_blocks=True),
    sglang=ServerSupport(moe_blocks=True, mlp_unsupported_reason=lambda leaf, config: "it skips this model's MLPs"),
)
