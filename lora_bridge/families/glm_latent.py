"""The GLM models with multi-head latent attention: GLM-4.7-Flash, and GLM-5, whose indexer picks the keys."""

from lora_bridge.families.family import Family

GLM4_MOE_LITE = Family(model_type="glm4_moe_lite")
GLM_MOE_DSA = Family(model_type="glm_moe_dsa")
