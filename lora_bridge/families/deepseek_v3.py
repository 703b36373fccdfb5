"""DeepSeek-V3: multi-head latent attention, dense first layers, and then experts beside a shared expert."""

from typing import Any

from lora_bridge.families.family import Family, ServerSupport
from lora_bridge.families.grouped_routing import megatron_routing_unsupported_reason
from lora_bridge.families.servers import SGLANG_LATENT_ATTENTION


def _megatron_unsupported_reason(config: Any) -> str | None:
    if config.attention_bias:
        return "Megatron's latent attention has no biases, and this config has attention_bias=True"
    if not getattr(config, "rope_interleave", True):
        return "Megatron's latent attention rotates neighbouring channels, and this config has rope_interleave=False"
    return megatron_routing_unsupported_reason(config)


DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    # Kimi K2 is this model at other sizes, under a name that transformers does not know.
    aliases=("kimi_k2",),
    replaces_remote_code_of=("kimi_k2",),
    trains_on_megatron=True,
    megatron_unsupported_reason=_megatron_unsupported_reason,
    vllm=ServerSupport(moe_blocks=True),
    sglang=SGLANG_LATENT_ATTENTION,
)
