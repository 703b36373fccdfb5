"""gpt-oss's experts, kept in MXFP4."""

from typing import Any

import torch
from torch import Tensor

from lora_bridge.models.huggingface.stacks import StackSlot
from lora_bridge.quant.mxfp4 import Mxfp4Stack


def is_mxfp4(config: Any) -> bool:
    return (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4"


def pack_experts(experts: Any, leaf: str, blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
    """Replaces one projection's parameter by these MXFP4 blocks."""
    StackSlot(experts, leaf).hold(Mxfp4Stack(blocks, scales, dtype))
