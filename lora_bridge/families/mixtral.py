"""Mixtral: plain experts, which its checkpoints and vLLM know by other names than transformers does."""

from lora_bridge.families.family import Family, GgufLayout, PerExpertNames, ServerSupport

MIXTRAL = Family(
    model_type="mixtral",
    gguf=GgufLayout("llama", pairs_rotary_rows=True),
    per_expert_names=PerExpertNames(block="block_sparse_moe", gate="w1", up="w3", down="w2"),
    vllm=ServerSupport(moe_blocks=True),
    sglang=ServerSupport(moe_blocks=True),
)
