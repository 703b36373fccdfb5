"""What a rank server imports before it forks, so that no rank has to."""

import gc
from importlib import import_module

from tests.support.ranks import HAS_BRIDGE

_SLOW_IMPORTS = (
    "torch._dynamo",
    "accelerate",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)


def import_transformers() -> None:
    for module in _SLOW_IMPORTS:
        import_module(module)
    gc.freeze()  # A fork that collected these objects would copy every page that holds one.


def import_megatron() -> None:
    """Turns the CPU runtime on, and imports megatron-core and, where it is installed, Megatron-Bridge."""
    from lora_bridge.cpu_runtime import enable_cpu_runtime

    enable_cpu_runtime()
    import_module("megatron.bridge" if HAS_BRIDGE else "megatron.core")
    import_transformers()
