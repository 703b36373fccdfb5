"""Chooses the engine that a recipe runs on, and refuses one that cannot work on this machine."""

from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

import torch
from transformers import PretrainedConfig

from lora_bridge.console import log
from lora_bridge.cpu_runtime.location import INSTALL_COMMAND
from lora_bridge.distributed import launch_size
from lora_bridge.engines.megatron.settings import MegatronSettings, ModelShape, check_layout
from lora_bridge.engines.processes import EngineName
from lora_bridge.errors import UserError
from lora_bridge.families import all_families, family_of
from lora_bridge.planning.capacity import check_capacity, footprint, model_config, require_gpu
from lora_bridge.planning.memory_keys import check_memory_keys, memory_keys
from lora_bridge.planning.settings import megatron_settings
from lora_bridge.recipe.schema import Recipe

_NO_FUSED_SINKS = "Transformer Engine fuses attention with sinks over packed sequences only from cuDNN 9.18"


def choose_engine(recipe: Recipe, *, rehearse: bool, rollout_backend: str | None = None) -> EngineName:
    """Returns and logs the engine for `recipe`. It refuses one that cannot work here, before any weights download.

    `rollout_backend` is where the task's steps sample, or None if they do not.
    """
    megatron = megatron_settings(recipe)
    if not rehearse:
        require_gpu(recipe, megatron)
    config = model_config(recipe)
    name, reason = _pick(recipe, config, megatron, rehearse)
    check_memory_keys(recipe, config, name, rollout_backend)
    if name == "megatron":
        _check_megatron(config, megatron)
        if not rehearse:
            _check_sinks(config, megatron)
    elif megatron.is_model_parallel:
        raise UserError(
            f"engine=transformers has only data parallelism. For {megatron.describe()} use engine=megatron."
        )
    size = launch_size()
    if not rehearse:
        needed = footprint(recipe, config, megatron if name == "megatron" else None, size, rollout_backend)
        check_capacity(needed, megatron)
    log(f"Engine: {name} ({reason}), {megatron.describe()}, {size} process{'es' * (size > 1)}.")
    return name


def _pick(
    recipe: Recipe, config: PretrainedConfig, megatron: MegatronSettings, rehearse: bool
) -> tuple[EngineName, str]:
    """Returns the engine, and the reason to show for it."""
    if recipe.engine != "auto":
        return recipe.engine, "as the recipe says"
    if megatron.is_model_parallel or megatron.provider:
        return "megatron", "the layout needs it" if megatron.is_model_parallel else "megatron.provider is set"
    if keys := memory_keys(recipe):
        return "transformers", f"{keys[0]} needs it"
    if not _has_bridge():
        return "transformers", "Megatron-Bridge is not installed"
    if not family_of(config).trains_on_megatron:
        return "transformers", f"the Megatron engine has no {config.model_type}"
    if rehearse:
        return "megatron", "it is installed"
    if not torch.accelerator.is_available():
        return "transformers", "there is no GPU"
    if find_spec("transformer_engine") is None:
        return "transformers", "Transformer Engine is not installed"
    if _lacks_fused_sinks(config):
        return "transformers", _NO_FUSED_SINKS
    return "megatron", "it is installed, and there is a GPU"


def _check_megatron(config: PretrainedConfig, megatron: MegatronSettings) -> None:
    """Refuses a family, a parallel layout or an installation that the Megatron engine cannot run."""
    if not family_of(config).trains_on_megatron:
        names = [name for name, family in all_families().items() if family.trains_on_megatron]
        raise UserError(
            f"The Megatron engine trains {', '.join(names)}, not {config.model_type}. "
            "Use engine=transformers, with no parallel sizes."
        )
    check_layout(megatron, ModelShape.from_config(config), launch_size(), old_core=_is_old_core())
    if not _has_bridge():
        raise UserError(
            "The Megatron engine needs Megatron-Bridge, on Python 3.12 or later. On a GPU machine install the "
            f"`megatron` extra; to run on a CPU: {INSTALL_COMMAND}"
        )


def _check_sinks(config: PretrainedConfig, megatron: MegatronSettings) -> None:
    """Warns if attention with sinks would run unfused, and refuses context parallelism then."""
    if not _lacks_fused_sinks(config):
        return
    if megatron.cp > 1:
        raise UserError(f"{_NO_FUSED_SINKS}, and context parallelism needs that. Upgrade cuDNN, or set parallel.cp=1.")
    log(f"Warning: {_NO_FUSED_SINKS}. Here it will run unfused, and its memory grows with the square of the length.")


def _lacks_fused_sinks(config: PretrainedConfig) -> bool:
    is_nvidia = torch.version.cuda is not None and torch.cuda.is_available()
    return is_nvidia and family_of(config).has_attention_sinks and (torch.backends.cudnn.version() or 0) < 91800


def _has_bridge() -> bool:
    return find_spec("megatron") is not None and find_spec("megatron.bridge") is not None


def _is_old_core() -> bool:
    try:
        return version("megatron-core").startswith(("0.15.", "0.16."))
    except PackageNotFoundError:
        return False
