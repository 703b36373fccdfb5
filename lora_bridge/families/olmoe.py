"""Ai2's OLMoE: plain experts, under the usual names."""

from lora_bridge.families.family import Family, GgufLayout, ServerSupport

OLMOE = Family(
    model_type="olmoe",
    gguf=GgufLayout("olmoe"),
    vllm=ServerSupport(moe_blocks=True),
    sglang=ServerSupport(moe_blocks=True),
)
