"""Families that differ from the generic one only in holding their experts as [experts, in, out]."""

from lora_bridge.families.family import Family

ARIA = Family(model_type="aria", transposes_experts=True)
ERGO = Family(model_type="ergo", transposes_experts=True)
