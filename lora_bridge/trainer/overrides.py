"""Loads a recipe with overrides that are Python values, as `train` and `LoraTrainer` take them."""

import json
import os
from collections.abc import Mapping
from typing import Any

from lora_bridge.errors import UserError
from lora_bridge.recipe import Recipe, load_recipe


def load_with_overrides(
    recipe: str | os.PathLike[str], overrides: Mapping[str, Any] | None, defaults: Mapping[str, Any] | None = None
) -> Recipe:
    """Loads a recipe with overrides from a Python dict.

    Each is turned into the command line's `key=value`, so that both get the same checks and messages.
    """
    if not isinstance(recipe, str | os.PathLike):
        raise UserError(f"The recipe must be a shipped recipe's name or a YAML file, not a {type(recipe).__name__}.")
    if overrides is not None and not isinstance(overrides, Mapping):
        raise UserError('The overrides must be a dict from dotted keys to values, such as {"train.steps": 10}.')
    arguments = [f"{key}={_as_text(key, value)}" for key, value in (overrides or {}).items()]
    return load_recipe(recipe, arguments, defaults=defaults or {})


def _as_text(key: str, value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    try:
        return json.dumps(value, ensure_ascii=False, default=_plain)
    except (TypeError, ValueError):
        raise UserError(
            f"The override {key} is a {type(value).__name__}. Give text, a path, a number, a bool, None, or a list or "
            "dict of those. A function is named as in a recipe: file.py:name."
        ) from None


def _plain(value: Any) -> Any:
    """Converts the values that JSON does not know: NumPy's numbers and arrays, and paths."""
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)
