"""Llama, and the models that use its code, such as SmolLM2."""

from lora_bridge.families.family import Family, GgufLayout

LLAMA = Family(
    model_type="llama",
    gguf=GgufLayout("llama", pairs_rotary_rows=True),
    trains_on_megatron=True,
    known_models={
        "HuggingFaceTB/SmolLM2-135M-Instruct": {
            "num_hidden_layers": 30,
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "vocab_size": 49152,
            "tie_word_embeddings": True,
        },
    },
)
