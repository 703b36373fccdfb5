"""Qwen3-MoE: plain experts, and optionally some layers with a dense MLP, which the servers handle badly."""

from typing import Any

from lora_bridge.families.family import Family, GgufLayout, ServerSupport


def _vllm_mlp_unsupported_reason(leaf: str, config: Any) -> str | None:
    if leaf in ("gate_proj", "up_proj") and not config.mlp_only_layers:
        return "it adapts this model's dense gate and up only if the model's config lists mlp_only_layers"
    return None


QWEN3_MOE = Family(
    model_type="qwen3_moe",
    gguf=GgufLayout("qwen3moe", ollama_takes_adapters=False),
    vllm=ServerSupport(moe_blocks=True, mlp_unsupported_reason=_vllm_mlp_unsupported_reason),
    sglang=ServerSupport(
        moe_blocks=True, mlp_unsupported_reason=lambda leaf, config: "it builds this model without its dense layers"
    ),
    trains_on_megatron=True,
    known_models={
        "Qwen/Qwen3-30B-A3B": {
            "num_hidden_layers": 48,
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "moe_intermediate_size": 768,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
            "vocab_size": 151936,
            "max_position_embeddings": 40960,
        },
    },
)
