"""The dense Qwen3.5 models: Gated DeltaNet in most layers, gated attention in the rest, and a vision tower."""

from lora_bridge.families.family import Family

QWEN3_5 = Family(model_type="qwen3_5", aliases=("qwen3_5_text",))
