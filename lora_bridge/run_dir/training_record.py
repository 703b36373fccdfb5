"""Makes the record of its training that an adapter carries: recipe values by dotted key, and the step reached.

`chat`, `generate` and `eval` read the keys that decide what the model is and sees, and model cards show all of them.
An adapter is shared more widely than its run, so the record names files without their folders, and no server.
"""

import os
from typing import Any
from urllib.parse import urlsplit

from lora_bridge.recipe.schema import Recipe
from lora_bridge.run_dir.changes import recipe_settings

# An adapter gives its trained answers only with these settings, and with its chat template.
INFERENCE_KEYS = ("model.dtype", "model.quantize", "data.system_prompt", "data.template_args")
_RUN_KEYS = (
    *("task", "data.path", "data.subset", "data.max_length", "lora.init_from", "lora.dropout"),
    *("train.epochs", "train.batch_size", "train.lr", "train.schedule", "train.weight_decay", "train.seed"),
)
# Each of these counts for the task that its section is named after.
_TASK_KEYS = (
    "grpo.reward",
    "grpo.environment",
    "grpo.loss",
    "grpo.group_size",
    "grpo.kl_coef",
    "dpo.beta",
    "distill.teacher",
)


def training_record(recipe: Recipe, step: int | None) -> dict[str, Any]:
    """Returns the record of an adapter after `step`. With None, a user's own loop trained it, on data of its own."""
    settings = recipe_settings(recipe)
    record = {key: settings.get(key) for key in INFERENCE_KEYS}
    if step is not None:
        keys = [*_RUN_KEYS, *(key for key in _TASK_KEYS if key.startswith(f"{recipe.task}."))]
        record |= {key: _without_folders(settings.get(key)) for key in keys} | {"step": step}
    return {key: value for key, value in record.items() if value not in (None, {})}


def _without_folders(value: Any) -> Any:
    """Cuts each absolute path or address in `value` to its last part. Hub names and system prompts stay whole."""
    if isinstance(value, dict):
        return {
            _without_folders(key): item if key == "system_prompt" else _without_folders(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return list(map(_without_folders, value))
    if isinstance(value, str) and "://" in value:
        return os.path.basename(urlsplit(value).path.rstrip("/").removesuffix("/v1")) or "a server"
    return os.path.basename(value) if isinstance(value, str) and os.path.isabs(value) else value
