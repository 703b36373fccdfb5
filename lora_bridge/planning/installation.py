"""Says whether a recipe needs the Megatron engine, and whether its packages are installed. It imports torch lazily."""

from importlib import import_module
from importlib.util import find_spec

from lora_bridge.cpu_runtime.location import INSTALL_COMMAND
from lora_bridge.engines.megatron.settings import MegatronSettings, set_environment
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import Recipe

GPU_INSTALL_COMMAND = "lora-bridge install megatron"


def megatron_reason(recipe: Recipe) -> str | None:
    """Says why `recipe` must run on the Megatron engine, or returns None if it need not."""
    if recipe.engine != "auto":
        return "as the recipe says" if recipe.engine == "megatron" else None
    if MegatronSettings(**recipe.parallel.model_dump()).is_model_parallel:
        return "the layout needs it"
    return "megatron.provider is set" if recipe.megatron.provider else None


def prepare_megatron(recipe: Recipe) -> None:
    """Readies this process if `recipe` may run on Megatron, and refuses one that must if its GPUs have no working TE.

    Call it before anything asks about a GPU.
    """
    is_needed = megatron_reason(recipe) is not None
    if is_needed or recipe.megatron.overlap_grad_reduce:
        set_environment()
    if is_needed and (fault := transformer_engine_fault()):
        raise UserError(
            f"On a GPU, the Megatron engine needs Transformer Engine, and {fault}. Run `{GPU_INSTALL_COMMAND}`, "
            "or see docs/cluster.md for NVIDIA's container."
        )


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
