"""IBM's Granite MoE. Its checkpoints hold fused experts, but vLLM takes an adapter for them expert by expert."""

from lora_bridge.families.family import Family, GgufLayout, PerExpertNames, ServerSupport

GRANITEMOE = Family(
    model_type="granitemoe",
    gguf=GgufLayout("granitemoe", pairs_rotary_rows=True),
    per_expert_names=PerExpertNames(block="block_sparse_moe"),
    peft_converts_old_names=False,
    vllm=ServerSupport(moe_blocks=True),
    sglang=ServerSupport(moe_blocks=True),
    known_models={
        "ibm-granite/granite-3.1-1b-a400m-instruct": {
            "num_hidden_layers": 24,
            "hidden_size": 1024,
            "intermediate_size": 512,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "num_local_experts": 32,
            "num_experts_per_tok": 8,
            "vocab_size": 49155,
            "tie_word_embeddings": True,
            "attention_multiplier": 0.015625,
            "embedding_multiplier": 12.0,
            "residual_multiplier": 0.22,
            "logits_scaling": 6.0,
        },
    },
)
