"""Llama 4: transposed experts whose routing weights scale their input, a shared expert, and a vision tower."""

from lora_bridge.families.family import Family, PerExpertNames, ServerSupport

LLAMA4 = Family(
    model_type="llama4",
    aliases=("llama4_text",),
    transposes_experts=True,
    scales_expert_inputs=True,
    per_expert_names=PerExpertNames(router="router"),
    peft_converts_old_names=False,
    peft_swaps_experts=True,
    vllm=ServerSupport(
        moe_blocks=True,
        refused={"*.experts.*": "it applies the routing weights to their adapters twice, at both ends"},
        multimodal_prefixes=("language_model.model.",),
    ),
    sglang=ServerSupport(
        mlp_unsupported_reason=lambda leaf, config: "it would adapt the experts too, and fails on their size",
        without_towers=ServerSupport(),
    ),
)
