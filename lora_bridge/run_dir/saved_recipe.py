"""Writes a run's recipe.yaml, without losing a file of that name that the user wrote or edited."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import yaml

from lora_bridge.console import log
from lora_bridge.formats.staging import keep_original, staged_folder
from lora_bridge.recipe import Recipe, dump_recipe
from lora_bridge.recipe.yaml_text import format_yaml
from lora_bridge.run_dir.changes import ALLOW_DATA_CHANGE

RECIPE_FILE = "recipe.yaml"


def write_recipe(folder: Path, recipe: Recipe, checkpoint_settings: Mapping[str, Any] | None) -> None:
    """Writes recipe.yaml. A different one is first copied aside, unless it is our dump of `checkpoint_settings`.

    Its formatting alone cannot show who wrote it, since a user's recipe often begins as the output of `--show`.
    `data.allow_change` is written as false: it accepts one change, and not every later one of a run from this file.
    """
    path = folder / RECIPE_FILE
    data = recipe.data.model_copy(update={"allow_change": False})
    content = dump_recipe(recipe.model_copy(update={"data": data})).encode()
    if path.exists():
        existing = path.read_bytes()
        if existing == content:
            return
        if checkpoint_settings is None or not _is_dump_of(checkpoint_settings, existing):
            log(f"{path} now records this run's settings. What it held is kept as {keep_original(path).name}.")
    with staged_folder(folder) as staging:
        (staging / RECIPE_FILE).write_bytes(content)


def _is_dump_of(settings: Mapping[str, Any], content: bytes) -> bool:
    """Returns whether `content` has the values of `settings`, laid out as we write them and so without comments."""
    if ALLOW_DATA_CHANGE in settings:
        settings = {**settings, ALLOW_DATA_CHANGE: False}
    try:
        values = yaml.safe_load(content)
        found = {key: reduce(getitem, key.split("."), values) for key in settings}
        found |= {key: sorted(set(found[key])) for key in ("lora.targets", "lora.exclude")}  # as checkpoints store them
    except (yaml.YAMLError, LookupError, TypeError, ValueError, RecursionError):
        return False
    return found == settings and format_yaml(values).encode() == content
