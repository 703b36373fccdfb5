"""Mistral Small 3 and Ministral 3: a dense language model beside a vision tower."""

from lora_bridge.families.family import Family, ServerSupport

MISTRAL3 = Family(
    model_type="mistral3",
    sglang=ServerSupport(refused={"*": "its class for this model does not keep adapters out of the tower"}),
)
