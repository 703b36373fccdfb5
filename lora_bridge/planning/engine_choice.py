"""Which engine a recipe runs on, and the joining of its processes."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any, Literal

import torch
import torch.distributed as dist

from lora_bridge.console import log
from lora_bridge.cpu_runtime import enable_cpu_runtime
from lora_bridge.cpu_runtime.location import INSTALL_COMMAND
from lora_bridge.engines.huggingface.engine import process_state
from lora_bridge.engines.megatron.settings import MegatronSettings, ModelShape, check_layout
from lora_bridge.errors import UserError
from lora_bridge.planning.capacity import check_capacity, model_config, require_gpu
from lora_bridge.recipe.schema import Recipe

EngineName = Literal["transformers", "megatron"]

_MEGATRON_FAMILIES = ("gpt_oss", "llama", "qwen2", "qwen3", "qwen3_moe")
_NO_FUSED_SINKS = "Transformer Engine fuses attention with sinks over packed sequences only from cuDNN 9.18"


def megatron_settings(recipe: Recipe) -> MegatronSettings:
    return MegatronSettings(**recipe.parallel.model_dump(), **recipe.megatron.model_dump())


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def choose_engine(recipe: Recipe, *, rehearse: bool) -> EngineName:
    """Says which engine runs the recipe. Refuses one that cannot work here, before any weights are downloaded."""
    if not rehearse:
        require_gpu(recipe, megatron_settings(recipe))
    config, megatron = model_config(recipe), megatron_settings(recipe)
    name, reason = _pick(recipe, config, megatron, rehearse)
    if name == "megatron":
        _check_megatron(config, megatron)
        if not rehearse:
            _check_sinks(config, megatron)
    elif megatron.is_model_parallel:
        raise UserError(
            f"engine=transformers has only data parallelism. For {megatron.describe()} use engine=megatron."
        )
    if not rehearse:
        check_capacity(recipe, config, megatron if name == "megatron" else None, world_size())
    log(f"Engine: {name} ({reason}), {megatron.describe()}, {world_size()} process{'es' * (world_size() > 1)}.")
    return name


@contextmanager
def join_processes(engine: EngineName) -> Iterator[None]:
    if engine == "megatron":
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron orders its overlapped collectives by this
        _quieten_megatron()
    device = process_state().device
    if engine == "megatron":
        if device.type == "cpu":
            enable_cpu_runtime()
        if not dist.is_initialized():  # Megatron wants a process group even for one process
            dist.init_process_group(
                dist.get_default_backend_for_device(device), store=dist.HashStore(), rank=0, world_size=1
            )
    yield
    if dist.is_initialized():
        dist.barrier(device_ids=None if device.type == "cpu" else [torch.accelerator.current_device_index()])
        dist.destroy_process_group()


def _quieten_megatron() -> None:
    """Every rank would print pages of set-up notes, and deprecations that only Megatron's developers can act on."""
    warnings.filterwarnings(
        "ignore", message="(?is).*(deprecated|experimental)", module=r"megatron\.|torch\.distributed"
    )
    logging.getLogger("megatron").setLevel(logging.WARNING)
    noisy = ("megatron.core.models.gpt.gpt_model", "megatron.core.distributed.distributed_data_parallel")
    for name in (*noisy, "torch.utils.cpp_extension"):
        logging.getLogger(name).addFilter(lambda record: record.levelno > logging.WARNING)


def _pick(recipe: Recipe, config: Any, megatron: MegatronSettings, rehearse: bool) -> tuple[EngineName, str]:
    if recipe.engine != "auto":
        return recipe.engine, "as the recipe says"
    if megatron.is_model_parallel or megatron.provider:
        return "megatron", "the layout needs it" if megatron.is_model_parallel else "megatron.provider is set"
    if not _has_bridge():
        return "transformers", "Megatron-Bridge is not installed"
    if config.model_type not in _MEGATRON_FAMILIES:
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


def _check_megatron(config: Any, megatron: MegatronSettings) -> None:
    if config.model_type not in _MEGATRON_FAMILIES:
        raise UserError(
            f"The Megatron engine trains {', '.join(_MEGATRON_FAMILIES)}, not {config.model_type}. "
            "Use engine=transformers, with no parallel sizes."
        )
    check_layout(megatron, ModelShape.from_config(config), world_size(), old_core=_is_old_core())
    if not _has_bridge():
        raise UserError(
            "The Megatron engine needs Megatron-Bridge, on Python 3.12 or later. On a GPU machine install the "
            f"`megatron` extra; to run on a CPU: {INSTALL_COMMAND}"
        )


def _check_sinks(config: Any, megatron: MegatronSettings) -> None:
    if not _lacks_fused_sinks(config):
        return
    if megatron.cp > 1:
        raise UserError(f"{_NO_FUSED_SINKS}, and context parallelism needs that. Upgrade cuDNN, or set parallel.cp=1.")
    log(f"Warning: {_NO_FUSED_SINKS}. Here it will run unfused, and its memory grows with the square of the length.")


def _lacks_fused_sinks(config: Any) -> bool:
    is_nvidia = torch.version.cuda is not None and torch.cuda.is_available()
    return is_nvidia and ModelShape.from_config(config).has_sinks and (torch.backends.cudnn.version() or 0) < 91800


def _has_bridge() -> bool:
    return find_spec("megatron") is not None and find_spec("megatron.bridge") is not None


def _is_old_core() -> bool:
    try:
        return version("megatron-core").startswith(("0.15.", "0.16."))
    except PackageNotFoundError:
        return False
