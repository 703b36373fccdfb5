"""What the servers support in several families alike."""

from lora_bridge.families.family import ServerSupport

# On a GPU, SGLang may make the shared expert one more routed expert, and then has no layer for its adapter.
SGLANG_SHARED_EXPERT = ("--disable-shared-experts-fusion",)
SGLANG_LATENT_ATTENTION = ServerSupport(
    moe_blocks=True,
    more_layers=("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj"),
    arguments=SGLANG_SHARED_EXPERT,
)
# It has no adapter for `in_proj_a` and `in_proj_b`.
SGLANG_DELTA_NET_LAYERS = ("in_proj_qkv", "in_proj_z", "out_proj")
# Its classes for Qwen3-Next and for Qwen3.5 without towers size adapters as for a plain Llama.
SGLANG_PLAIN_SIZES = ServerSupport(
    refused={
        "*.[qkv]_proj": "it leaves no room for the gate in this model's q_proj",
        "*.experts.*": "it would adapt the shared expert too, at the wrong size",
    }
)
