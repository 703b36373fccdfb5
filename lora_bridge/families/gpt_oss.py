"""OpenAI's gpt-oss: experts that are transposed, interleaved and biased, and attention with sinks."""

from lora_bridge.families.family import Family, GgufLayout, ServerSupport

_SIZES = {
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_experts_per_tok": 4,
    "vocab_size": 201088,
    "quantization_config": {"quant_method": "mxfp4"},
}

GPT_OSS = Family(
    model_type="gpt_oss",
    gguf=GgufLayout("gpt-oss", ollama_takes_adapters=False),
    interleaves_gate_up=True,
    transposes_experts=True,
    has_expert_bias=True,
    has_attention_sinks=True,
    per_expert_names=None,
    peft_converts_old_names=False,
    vllm=ServerSupport(
        moe_blocks=True,
        router_warning="On ROCm, vLLM multiplies by gpt-oss's router weight directly, and skips the router's adapter.",
    ),
    sglang=ServerSupport(moe_blocks=True),
    trains_on_megatron=True,
    # Both are needed: MiniMax-M3 has the same gated activation, but no sinks.
    megatron_markers={"glu_linear_offset": 1, "softmax_type": "learnable"},
    megatron_router_name="router",
    known_models={
        "openai/gpt-oss-20b": {**_SIZES, "num_hidden_layers": 24, "num_local_experts": 32},
        "openai/gpt-oss-120b": {**_SIZES, "num_hidden_layers": 36, "num_local_experts": 128},
    },
)
