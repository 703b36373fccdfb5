"""Gemma 3, and Gemma 4, whose MoE models have experts beside each dense MLP. Most have a vision tower."""

from lora_bridge.families.family import Family, ServerSupport

GEMMA3 = Family(model_type="gemma3", aliases=("gemma3_text",))
GEMMA4 = Family(
    model_type="gemma4",
    aliases=("gemma4_text",),
    per_expert_names=None,
    vllm=ServerSupport(moe_blocks=True),
    sglang=ServerSupport(refused={"*": "it sizes every layer's adapter alike, and this model's layers differ"}),
)
