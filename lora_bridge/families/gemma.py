"""Gemma 3, and Gemma 4, whose MoE models have experts beside each dense MLP. Most have a vision tower."""

from lora_bridge.families.family import Family

GEMMA3 = Family(model_type="gemma3", aliases=("gemma3_text",))
GEMMA4 = Family(model_type="gemma4", aliases=("gemma4_text",))
