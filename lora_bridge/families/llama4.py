"""Llama 4: transposed experts whose routing weights scale their input, a shared expert, and a vision tower."""

from lora_bridge.families.family import Family

LLAMA4 = Family(model_type="llama4", aliases=("llama4_text",), transposes_experts=True)
