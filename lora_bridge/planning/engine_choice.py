"""Chooses the engine that a recipe runs on, and refuses one that cannot work on this machine."""

from importlib.metadata import PackageNotFoundError, version

from transformers import PretrainedConfig

from lora_bridge.console import log
from lora_bridge.distributed import launch_size
from lora_bridge.engines.megatron.settings import MegatronSettings, ModelShape, check_layout
from lora_bridge.engines.processes import EngineName
from lora_bridge.errors import UserError
from lora_bridge.families import all_families, family_of
from lora_bridge.planning.capacity import check_capacity, footprint, model_config, require_gpu
from lora_bridge.planning.installation import (
    has_bridge,
    megatron_reason,
    prepare_megatron,
    require_bridge,
    transformer_engine_fault,
)
from lora_bridge.planning.memory_keys import check_memory_keys, memory_keys
from lora_bridge.planning.serving import check_serving
from lora_bridge.planning.settings import megatron_settings
from lora_bridge.recipe.schema import Recipe


def choose_engine(recipe: Recipe, *, rehearse: bool, rollout_backend: str | None = None) -> EngineName:
    """Returns and logs the engine for `recipe`. It refuses one that cannot work here, before any weights download.

    `rollout_backend` is where the task's steps sample, or None if they do not.
    """
    megatron = megatron_settings(recipe)
    if not rehearse:
        prepare_megatron(recipe)
        require_gpu(recipe, megatron)
    config = model_config(recipe)
    name, reason = _pick(recipe, config)
    check_memory_keys(recipe, config, name, rollout_backend)
    if name == "megatron":
        _check_megatron(config, megatron)
    elif megatron.is_model_parallel:
        raise UserError(
            f"engine=transformers has only data parallelism. For {megatron.describe()} use engine=megatron."
        )
    check_serving(recipe, config, rollout_backend)
    size = launch_size()
    if not rehearse:
        needed = footprint(recipe, config, megatron if name == "megatron" else None, size, rollout_backend)
        check_capacity(needed, megatron)
    log(f"Engine: {name} ({reason}), {megatron.describe()}, {size} process{'es' * (size > 1)}.")
    return name


def _pick(recipe: Recipe, config: PretrainedConfig) -> tuple[EngineName, str]:
    """Returns the engine, and the reason to show for it. A rehearsal gets the engine of the run that it rehearses."""
    if reason := megatron_reason(recipe):
        return "megatron", reason
    if recipe.engine != "auto":
        return recipe.engine, "as the recipe says"
    if keys := memory_keys(recipe):
        return "transformers", f"{keys[0]} needs it"
    if not recipe.megatron.overlap_grad_reduce:
        return "transformers", "the layout needs no other"
    if has_bridge() and not _megatron_refusal(config) and not transformer_engine_fault():
        return "megatron", "megatron.overlap_grad_reduce is set"
    return "transformers", "Megatron cannot run this here, so megatron.overlap_grad_reduce has no effect"


def _check_megatron(config: PretrainedConfig, megatron: MegatronSettings) -> None:
    """Refuses a family, a parallel layout or an installation that the Megatron engine cannot run."""
    if refusal := _megatron_refusal(config):
        raise UserError(f"{refusal}. Use engine=transformers, with no parallel sizes.")
    check_layout(megatron, ModelShape.from_config(config), launch_size(), old_core=_is_old_core())
    require_bridge()


def _megatron_refusal(config: PretrainedConfig) -> str | None:
    """Says why the Megatron engine cannot train this model at any layout, if it cannot."""
    family = family_of(config)
    if not family.trains_on_megatron:
        names = [name for name, each in all_families().items() if each.trains_on_megatron and name not in each.aliases]
        return f"The Megatron engine trains {', '.join(names)}, not {config.model_type}"
    reason = family.megatron_unsupported_reason(config.get_text_config())
    return reason and f"The Megatron engine cannot train this {config.model_type}: {reason}"


def _is_old_core() -> bool:
    try:
        return version("megatron-core").startswith(("0.15.", "0.16."))
    except PackageNotFoundError:
        return False
