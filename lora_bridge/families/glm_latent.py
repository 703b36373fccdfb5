"""The GLM models with multi-head latent attention: GLM-4.7-Flash, and GLM-5, whose indexer picks the keys."""

from lora_bridge.families.family import Family, ServerSupport
from lora_bridge.families.servers import SGLANG_LATENT_ATTENTION

GLM4_MOE_LITE = Family(model_type="glm4_moe_lite", vllm=ServerSupport(moe_blocks=True), sglang=SGLANG_LATENT_ATTENTION)
GLM_MOE_DSA = Family(
    model_type="glm_moe_dsa",
    vllm=ServerSupport(
        moe_blocks=True,
        refused={
            "*.kv_b_proj": "on a GPU it multiplies by this layer's weight, and skips the adapter",
            "*.indexer.*": "its adapters of the indexer are unchecked",
        },
    ),
    sglang=SGLANG_LATENT_ATTENTION,
)
