"""GLM-4.5 to 4.7: the MoE blocks of DeepSeek-V3, with grouped-query attention."""

from lora_bridge.families.family import Family

GLM4_MOE = Family(
    model_type="glm4_moe",
)
