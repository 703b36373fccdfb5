"""MiniMax-M2: plain experts, under the names that Mixtral's have."""

from lora_bridge.families.family import Family, PerExpertNames, ServerSupport

MINIMAX_M2 = Family(
    model_type="minimax_m2",
    per_expert_names=PerExpertNames(block="block_sparse_moe", gate="w1", up="w3", down="w2"),
    vllm=ServerSupport(moe_blocks=True),
    sglang=ServerSupport(moe_blocks=True),
)
