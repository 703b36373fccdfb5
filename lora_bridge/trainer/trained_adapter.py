"""Finds the adapter that `chat`, `generate` or `eval` is given, and the settings under which it was trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_bridge.errors import UserError, did_you_mean
from lora_bridge.formats.files import TEMPLATE_FILE, StoredAdapter, read_files
from lora_bridge.formats.parameter_files import warn_if_unfrozen
from lora_bridge.recipe import Recipe, load_recipe
from lora_bridge.recipe.keys import KEYS
from lora_bridge.recipe.loading import recipe_from_values
from lora_bridge.run_dir.adapter_choice import find_adapter
from lora_bridge.run_dir.changes import recipe_settings
from lora_bridge.run_dir.folder import ADAPTER_FOLDER
from lora_bridge.run_dir.history import CHECKPOINTS_FOLDER
from lora_bridge.run_dir.saved_recipe import RECIPE_FILE
from lora_bridge.run_dir.training_record import INFERENCE_KEYS

# The recipe keys, and the starts of keys, that have an effect on answering.
_ANSWERING_KEYS = (
    *("model.", "data.system_prompt", "data.chat_template", "data.template_args", "data.columns"),
    *("lora.backend", "rollout.batch_size", "rollout.cuda_graphs"),
)


@dataclass(frozen=True)
class TrainedAdapter:
    """An adapter's folder and files. `settings` are the recipe values that it needs, by dotted key."""

    folder: Path
    stored: StoredAdapter
    settings: dict[str, Any]


def open_trained(name: str) -> TrainedAdapter:
    """Reads the adapter in a folder, in a run's folder or on the Hub."""
    folder = find_adapter(name)
    stored = read_files(folder)
    warn_if_unfrozen(folder)
    record = stored.training or _settings_of_run_around(folder)
    settings = {key: record.get(key) for key in INFERENCE_KEYS}
    settings["model.path"] = stored.config.get("base_model_name_or_path")
    settings["model.revision"] = stored.config.get("revision")
    has_template = stored.chat_template is not None
    old_template = None if stored.training else record.get("data.chat_template")
    settings["data.chat_template"] = str(folder.absolute() / TEMPLATE_FILE) if has_template else old_template
    return TrainedAdapter(folder, stored, {key: value for key, value in settings.items() if value})


def answering_recipe(adapter: TrainedAdapter, overrides: Sequence[str]) -> Recipe:
    """Returns a recipe that loads the adapter's base and renders prompts as they were in training."""
    keys = [override.partition("=")[0].strip() for override in overrides if "=" in override]
    for key in keys:
        if not key.startswith(_ANSWERING_KEYS):
            known = [name for name in KEYS if name.startswith(_ANSWERING_KEYS)]
            raise UserError(
                f"{key} has no effect on answers.{did_you_mean(key, known)} These have: {', '.join(known)}."
            )
    settings = dict(adapter.settings)
    if "model.path" in keys:
        settings.pop("model.revision", None)
    elif "model.path" not in settings:
        raise UserError("The adapter does not record its base model. Name it with --base-model.")
    # A recipe must name these, and answering reads neither.
    recipe = recipe_from_values(settings | {"output_dir": ".", "data.path": "generated:mixed"}, overrides)
    if "model.dtype" in settings or "model.dtype" in keys:
        return recipe
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"dtype": _stored_dtype(recipe)})})


def _stored_dtype(recipe: Recipe) -> str:
    """Returns float32 for a checkpoint that is stored so, as transformers would load it, and otherwise bfloat16."""
    from lora_bridge.engines.huggingface.loading import load_config
    from lora_bridge.planning.settings import model_source

    return "float32" if str(load_config(model_source(recipe.model)).dtype) == "torch.float32" else "bfloat16"


def _settings_of_run_around(folder: Path) -> dict[str, Any]:
    """Returns the settings of the run in which an adapter still lies. Release 0.1.0 recorded them only there."""
    folder = folder.resolve()
    if folder.parent.name == CHECKPOINTS_FOLDER:
        path = folder.parents[1] / RECIPE_FILE
    elif folder.name == ADAPTER_FOLDER:
        path = folder.parent / RECIPE_FILE
    else:
        return {}
    is_a_runs = path.is_file() and path.read_bytes().startswith(b"format_version:")
    return recipe_settings(load_recipe(path)) if is_a_runs else {}
