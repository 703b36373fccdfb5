"""DeepSeek-V3: multi-head latent attention, dense first layers, and then experts beside a shared expert."""

from lora_bridge.families.family import Family

DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
)
