"""Qwen3.5-MoE: the layers of dense Qwen3.5, with experts and one gated shared expert in place of each MLP."""

from lora_bridge.families.family import Family, ServerSupport
from lora_bridge.families.qwen3_5 import QWEN3_5
from lora_bridge.families.servers import SGLANG_DELTA_NET_LAYERS, SGLANG_PLAIN_SIZES, SGLANG_SHARED_EXPERT

QWEN3_5_MOE = Family(
    model_type="qwen3_5_moe",
    aliases=("qwen3_5_moe_text",),
    trains_on_megatron=True,
    megatron_markers={"attention_output_gate": True, "is_hybrid_model": True, "moe_shared_expert_gate": True},
    delta_net_inputs=QWEN3_5.delta_net_inputs,
    megatron_unsupported_reason=QWEN3_5.megatron_unsupported_reason,
    miniature_overrides=QWEN3_5.miniature_overrides,
    has_attention_gate=True,
    peft_converts_old_names=False,
    vllm=ServerSupport(moe_blocks=True, fuses_multimodal_experts=True),
    sglang=ServerSupport(
        moe_blocks=True,
        more_layers=SGLANG_DELTA_NET_LAYERS,
        arguments=SGLANG_SHARED_EXPERT,
        without_towers=SGLANG_PLAIN_SIZES,
    ),
    known_models={
        "Qwen/Qwen3.5-35B-A3B": {
            "text_config": {
                "num_hidden_layers": 40,
                "layer_types": 10 * [*3 * ["linear_attention"], "full_attention"],
                "full_attention_interval": 4,
                "hidden_size": 2048,
                "num_attention_heads": 16,
                "num_key_value_heads": 2,
                "head_dim": 256,
                "linear_num_key_heads": 16,
                "linear_num_value_heads": 32,
                "linear_key_head_dim": 128,
                "linear_value_head_dim": 128,
                "num_experts": 256,
                "num_experts_per_tok": 8,
                "moe_intermediate_size": 512,
                "shared_expert_intermediate_size": 512,
                "vocab_size": 248320,
                "max_position_embeddings": 262144,
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 1e7,
                    "partial_rotary_factor": 0.25,
                    "mrope_interleaved": True,
                    "mrope_section": [11, 11, 10],
                },
            },
            "vision_config": {"out_hidden_size": 2048},
        },
    },
)
