"""The dense Qwen3 models."""

from lora_bridge.families.family import Family, GgufLayout

QWEN3 = Family(
    model_type="qwen3",
    gguf=GgufLayout("qwen3", ollama_takes_adapters=False),
    trains_on_megatron=True,
    known_models={
        "Qwen/Qwen3-4B": {
            "num_hidden_layers": 36,
            "hidden_size": 2560,
            "intermediate_size": 9728,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "vocab_size": 151936,
            "max_position_embeddings": 40960,
            "tie_word_embeddings": True,
        },
    },
)
