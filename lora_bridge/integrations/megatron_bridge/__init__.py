"""Our adapters in Megatron-Bridge. Importing this imports Bridge, and changes nothing in it."""

from lora_bridge.integrations.megatron_bridge.exports import install
from lora_bridge.integrations.megatron_bridge.lora import LoRA
from lora_bridge.models.megatron.checkpointing import base_only

__all__ = ["LoRA", "base_only", "install"]
