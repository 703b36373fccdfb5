"""LoRA for mixture-of-experts models, on transformers and on Megatron. docs/python.md describes these names.

Those that need torch load on first use, so that the command line can refuse a bad recipe at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lora_bridge.errors import UserError
from lora_bridge.spec import LoraSpec

if TYPE_CHECKING:
    from lora_bridge.api import adapters_disabled, inject, load_adapter, reference_model, save_adapter
    from lora_bridge.data.sample import Sample
    from lora_bridge.engines.protocol import LossResult, TokenScores
    from lora_bridge.formats.export import consumer_tensors, export_adapter
    from lora_bridge.models.adapted import get_weights
    from lora_bridge.trainer.lora_trainer import Generation, LoraTrainer
    from lora_bridge.trainer.run import TrainResult, train
    from lora_bridge.vendors import install_rocm_fallback

_NAMES_BY_MODULE = {
    "api": ("adapters_disabled", "inject", "load_adapter", "reference_model", "save_adapter"),
    "data.sample": ("Sample",),
    "engines.protocol": ("LossResult", "TokenScores"),
    "formats.export": ("consumer_tensors", "export_adapter"),
    "models.adapted": ("get_weights",),
    "trainer.lora_trainer": ("Generation", "LoraTrainer"),
    "trainer.run": ("TrainResult", "train"),
    "vendors": ("install_rocm_fallback",),
}

__all__ = [
    "Generation",
    "LoraSpec",
    "LoraTrainer",
    "LossResult",
    "Sample",
    "TokenScores",
    "TrainResult",
    "UserError",
    "adapters_disabled",
    "consumer_tensors",
    "export_adapter",
    "get_weights",
    "inject",
    "install_rocm_fallback",
    "load_adapter",
    "reference_model",
    "save_adapter",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
