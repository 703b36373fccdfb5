"""Qwen3-Next: like Qwen3.5-MoE, but with no vision tower, and with DeltaNet's inputs fused into two layers."""

from lora_bridge.families.family import Family

QWEN3_NEXT = Family(
    model_type="qwen3_next",
)
