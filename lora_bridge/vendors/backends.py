"""Choosing the implementation of the expert product."""

import torch

from lora_bridge.adapters.grouped import GroupedProduct, loop_product, torch_product
from lora_bridge.spec import Backend


def select_product(backend: Backend, device: torch.device, dtype: torch.dtype) -> GroupedProduct:
    return loop_product if backend == "loop" or dtype == torch.float64 else torch_product
