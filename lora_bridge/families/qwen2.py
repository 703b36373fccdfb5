"""The dense Qwen2 and Qwen2.5 models."""

from lora_bridge.families.family import Family, GgufLayout

QWEN2 = Family(
    model_type="qwen2",
    gguf=GgufLayout("qwen2"),
    trains_on_megatron=True,
    known_models={
        "Qwen/Qwen2.5-0.5B-Instruct": {
            "num_hidden_layers": 24,
            "hidden_size": 896,
            "intermediate_size": 4864,
            "num_attention_heads": 14,
            "num_key_value_heads": 2,
            "vocab_size": 151936,
            "tie_word_embeddings": True,
        },
    },
)
