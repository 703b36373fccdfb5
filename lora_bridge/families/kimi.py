"""Kimi K2.5: the language model of DeepSeek-V3 beside a vision tower."""

from lora_bridge.families.family import Family, ServerSupport

KIMI_K25 = Family(
    model_type="kimi_k25",
    replaces_remote_code_of=("kimi_k25",),
    vllm=ServerSupport(refused={"*": "its class for this model takes no adapters"}),
)
