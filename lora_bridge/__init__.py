"""LoRA for mixture-of-experts models, on transformers and on Megatron.

The names that need torch load on first use, so that the command line can refuse a bad recipe at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lora_bridge.errors import UserError
from lora_bridge.spec import LoraSpec

if TYPE_CHECKING:
    from lora_bridge.api import adapters_disabled, inject, load_adapter, save_adapter

__all__ = ["LoraSpec", "UserError", "adapters_disabled", "inject", "load_adapter", "save_adapter"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("lora_bridge.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
