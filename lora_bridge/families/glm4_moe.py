"""GLM-4.5 to 4.7: the MoE blocks of DeepSeek-V3, with grouped-query attention."""

from typing import Any

from lora_bridge.families.family import Family, ServerSupport
from lora_bridge.families.grouped_routing import megatron_routing_unsupported_reason
from lora_bridge.families.servers import SGLANG_SHARED_EXPERT


def _megatron_unsupported_reason(config: Any) -> str | None:
    if config.n_shared_experts != 1:
        return f"Megatron-Bridge builds one shared expert, and this config has {config.n_shared_experts}"
    return megatron_routing_unsupported_reason(config)


GLM4_MOE = Family(
    model_type="glm4_moe",
    trains_on_megatron=True,
    megatron_unsupported_reason=_megatron_unsupported_reason,
    vllm=ServerSupport(moe_blocks=True),
    sglang=ServerSupport(moe_blocks=True, arguments=SGLANG_SHARED_EXPERT),
)
