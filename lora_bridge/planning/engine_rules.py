"""Says which engine a recipe takes, and refuses a model, a parallel layout or a setting that this engine cannot run."""

from importlib.metadata import PackageNotFoundError, version

from transformers import PretrainedConfig

from lora_bridge.engines.megatron.settings import MegatronSettings, ModelShape, check_layout, layout_faults
from lora_bridge.engines.processes import EngineName
from lora_bridge.errors import UserError
from lora_bridge.families import all_families, family_of
from lora_bridge.planning.installation import has_bridge, megatron_reason, transformer_engine_fault
from lora_bridge.planning.memory_keys import memory_keys
from lora_bridge.planning.settings import megatron_settings
from lora_bridge.recipe.schema import Recipe


def engine_for(recipe: Recipe, config: PretrainedConfig, world_size: int) -> tuple[EngineName, str]:
    """Returns the engine for `recipe` on so many processes, and the reason to show for it."""
    megatron = megatron_settings(recipe)
    name, reason = _pick(recipe, config)
    if name == "megatron" and (keys := memory_keys(recipe)):
        raise UserError(
            f"The Megatron engine has no {' or '.join(keys)}. Use engine=transformers with no parallel sizes, or leave "
            "that out and spread the model with parallel.ep, and long samples with parallel.cp."
        )
    if name == "megatron":
        _check_megatron(config, megatron, world_size)
    elif megatron.is_model_parallel:
        raise UserError(
            f"engine=transformers has only data parallelism. For {megatron.describe()} use engine=megatron."
        )
    return name, reason


def layout_works(recipe: Recipe, config: PretrainedConfig, world_size: int) -> bool:
    """Tells quickly whether the recipe's parallel layout can run. `engine_for` also searches for one that can."""
    megatron = megatron_settings(recipe)
    if not megatron.is_model_parallel:
        return True
    if _megatron_refusal(config):
        return False
    return not layout_faults(megatron, ModelShape.from_config(config), world_size, _is_old_core())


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


def _check_megatron(config: PretrainedConfig, megatron: MegatronSettings, world_size: int) -> None:
    """Refuses a family or a parallel layout that the Megatron engine cannot run."""
    if refusal := _megatron_refusal(config):
        raise UserError(f"{refusal}. Use engine=transformers, with no parallel sizes.")
    check_layout(megatron, ModelShape.from_config(config), world_size, old_core=_is_old_core())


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
