"""Says whether the Megatron engine's packages are installed, and how to install those that are not."""

from importlib import import_module
from importlib.util import find_spec

from lora_bridge.cpu_runtime.location import INSTALL_COMMAND
from lora_bridge.errors import UserError

GPU_INSTALL_COMMAND = "lora-bridge install megatron"


def has_bridge() -> bool:
    return find_spec("megatron") is not None and find_spec("megatron.bridge") is not None


def require_bridge() -> None:
    if not has_bridge():
        raise UserError(
            "The Megatron engine needs Megatron-Bridge, on Python 3.12 or later. On a GPU machine run "
            f"`{GPU_INSTALL_COMMAND}`; to run on a CPU: {INSTALL_COMMAND}"
        )


def transformer_engine_fault() -> str | None:
    """Says why Transformer Engine cannot run on this machine's GPUs. Without any, the CPU runtime brings its own."""
    import torch

    if not torch.cuda.is_available():
        return None
    if find_spec("transformer_engine") is None:
        return "it is not installed"
    try:
        import_module("transformer_engine.pytorch")
    except Exception as error:  # A build for another torch or CUDA fails in many ways.
        return f"it fails to import ({type(error).__name__}: {error}), so uninstall it first"
    return None


def require_transformer_engine() -> None:
    if fault := transformer_engine_fault():
        raise UserError(
            f"On a GPU, the Megatron engine needs Transformer Engine, and {fault}. Run `{GPU_INSTALL_COMMAND}`, "
            "or see docs/cluster.md for NVIDIA's container."
        )
