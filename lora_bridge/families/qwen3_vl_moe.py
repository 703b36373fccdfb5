"""Qwen3-VL-MoE: Qwen3-MoE beside a vision tower."""

from lora_bridge.families.family import Family

QWEN3_VL_MOE = Family(model_type="qwen3_vl_moe", aliases=("qwen3_vl_moe_text",))
