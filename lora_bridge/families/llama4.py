"""Llama 4: transposed experts whose routing weights scale their input, a shared expert, and a vision tower."""

from typing import Any

from lora_bridge.families.family import Family, PerExpertNames, ServerSupport


def _sglang_mlp_unsupported_reason(leaf: str, config: Any) -> str | None:
    return "it would adapt the experts too, and fails on their size" if LLAMA4.is_multimodal(config) else None


LLAMA4: Family = Family(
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
    sglang=ServerSupport(mlp_unsupported_reason=_sglang_mlp_unsupported_reason),
)
