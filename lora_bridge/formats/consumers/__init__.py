"""The programs that load adapters, one module each: what to write for one, and what it would misread.

PEFT, vLLM and SGLang load folders, and are listed in `CONSUMERS`. Megatron-Bridge takes only a stream of tensors.
"""

from typing import Literal

from lora_bridge.errors import UserError
from lora_bridge.formats.consumers.consumer import Consumer
from lora_bridge.formats.consumers.peft import Peft
from lora_bridge.formats.consumers.sglang import Sglang
from lora_bridge.formats.consumers.vllm import Vllm

Format = Literal["peft", "vllm", "sglang"]

CONSUMERS: dict[str, Consumer] = {consumer.format: consumer for consumer in (Peft(), Vllm(), Sglang())}


def consumer_for(format: str) -> Consumer:
    """Returns the consumer that a `--format` value names."""
    if not isinstance(format, str) or format not in CONSUMERS:
        raise UserError(f"format must be one of {', '.join(CONSUMERS)}, not {format!r}.")
    return CONSUMERS[format]
