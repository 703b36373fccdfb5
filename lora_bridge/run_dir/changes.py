"""Finds how a recipe differs from the run that it would continue, and which differences rule that out."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from lora_bridge.recipe.schema import Recipe
from lora_bridge.run_dir.manifest import RunIdentity

# These fix the adapter's shape and meaning, or the rows and the sampler of each step.
_FIXED_KEYS = (
    "task",
    "model.quantize",
    "lora.rank",
    "lora.alpha",
    "lora.targets",
    "lora.exclude",
    "lora.experts",
    "lora.expert_rank",
    "lora.rslora",
    "lora.init_from",
    "data.shuffle",
    "train.batch_size",
    "train.seed",
    "rollout.max_staleness",
)
# What a release that lacked these keys did.
_BEFORE_THEY_EXISTED: dict[str, Any] = {"model.quantize": None, "rollout.max_staleness": 0}
ALLOW_DATA_CHANGE = "data.allow_change"
_BASE_KEYS = ("model.path", "model.revision")


def recipe_settings(recipe: Recipe) -> dict[str, Any]:
    """Returns the recipe's values by dotted key, in the form that checkpoints store and compare."""
    settings = _flatten(recipe)
    del settings["output_dir"]  # A run may be moved.
    return settings | {key: sorted(set(settings[key])) for key in ("lora.targets", "lora.exclude")}


def changed_settings(before: RunIdentity, now: RunIdentity) -> dict[str, str]:
    """Returns a line to show for each key that differs. It skips keys that one side's release did not have."""
    old, new = _BEFORE_THEY_EXISTED | before.settings, now.settings
    keys = [key for key in new if key in old and old[key] != new[key] and key != ALLOW_DATA_CHANGE]
    if "lora.init_from" in keys and _is_unresolved_form(new["lora.init_from"], of=old["lora.init_from"]):
        keys.remove("lora.init_from")
    return {key: f"{key}: was {_show(old[key])}, is now {_show(new[key])}" for key in keys}


def conflicts(before: RunIdentity, now: RunIdentity) -> list[str]:
    """Returns a line for each change that forbids resuming. Model and data are compared by content, not path."""
    changed = changed_settings(before, now)
    lines = [line for key, line in changed.items() if key in _FIXED_KEYS]
    base_lines = [changed[key] for key in _BASE_KEYS if key in changed]
    if before.base_fingerprint is None or now.base_fingerprint is None:
        lines += base_lines
    elif before.base_fingerprint != now.base_fingerprint:
        lines += [f"the base model: {now.settings['model.path']} has other weights or another config", *base_lines]
    if not now.settings.get(ALLOW_DATA_CHANGE) and (change := data_change(before, now)):
        lines.append(change)
        lines += [line for key, line in changed.items() if key.startswith("data.") and key not in _FIXED_KEYS]
        if before.data_version != now.data_version:
            lines.append(
                "a possible cause: another release of lora_bridge wrote the checkpoint, and this one reads some rows "
                "differently, keeping parts that were dropped (docs/data.md)"
            )
    return lines


def data_change(before: RunIdentity, now: RunIdentity) -> str | None:
    """Returns a line that says how the training data differs, if it is known to."""
    if now.data_fingerprint not in (None, before.data_fingerprint):
        return f"the training data: {now.settings['data.path']} gives other rows or tokens"
    if before.fields_fingerprint and now.fields_fingerprint not in (None, before.fields_fingerprint):
        return f"the training data: {now.settings['data.path']} has other values in the columns that a reward can read"
    return None


def _flatten(section: BaseModel, prefix: str = "") -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, plain in section.model_dump(mode="json").items():
        value = getattr(section, name)
        settings |= _flatten(value, f"{prefix}{name}.") if isinstance(value, BaseModel) else {prefix + name: plain}
    return settings


def _is_unresolved_form(path: str | None, *, of: str | None) -> bool:
    """Returns whether `path` is a relative form of the absolute path `of`, to a folder that has gone.

    A recipe's relative path is made absolute only while it exists, and a resumed run needs no initial adapter.
    """
    if path is None or of is None or Path(path).exists():
        return False
    parts = tuple(part for part in Path(path).parts if part != "..")
    return Path(of).parts[-len(parts) :] == parts


def _show(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
