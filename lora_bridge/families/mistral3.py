"""Mistral Small 3 and Ministral 3: a dense language model beside a vision tower."""

from lora_bridge.families.family import Family

MISTRAL3 = Family(model_type="mistral3")
