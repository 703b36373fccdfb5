"""The files beside a saved adapter that hold a model's parameters under their own names."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lora_bridge.errors import UserError
from lora_bridge.formats.base_checkpoint import SINGLE_FILE
from lora_bridge.formats.files import UNFROZEN_FILE, copied
from lora_bridge.formats.staging import staged_folder
from lora_bridge.terminal import show


def write_unfrozen(folder: Path, parameters: Mapping[str, Tensor]) -> None:
    """Writes `parameters` beside the adapter in `folder`. If there are none, it removes an earlier adapter's."""
    if parameters:
        _write(folder / UNFROZEN_FILE, parameters)
    else:
        (folder / UNFROZEN_FILE).unlink(missing_ok=True)


def read_unfrozen(folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """Returns the unfrozen parameters in `folder`, if it has any, and refuses them unless they have these `shapes`."""
    path = folder / UNFROZEN_FILE
    try:
        parameters = load_file(path) if path.exists() else {}
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    for name, value in parameters.items():
        if shapes.get(name) != value.shape:
            raise UserError(
                f"{path} has {name} of shape {list(value.shape)}, and this model has no such parameter. "
                "If you resized the embeddings for training, resize them here too."
            )
    return parameters


def warn_if_unfrozen(folder: Path) -> None:
    """Warns, for a command that takes only the adapter in `folder`, of the weights that were trained beside it."""
    if (folder / UNFROZEN_FILE).exists():
        show(f"warning: {UNFROZEN_FILE} is left out. Its weights were trained beside the adapter.", file=sys.stderr)


def write_for_resuming(folder: Path, parameters: Mapping[str, Tensor]) -> None:
    """Writes the trained `parameters` where transformers' Trainer reloads them, if `folder` is one of its checkpoints.

    Trainer reads an adapter's own files only into a PeftModel. For any other model it passes this file to
    `load_state_dict`, which leaves the parameters that the file lacks as they are.
    """
    if re.fullmatch(r"(tmp-)?checkpoint-\d+", folder.name):
        _write(folder / SINGLE_FILE, parameters)


def _write(path: Path, parameters: Mapping[str, Tensor]) -> None:
    with staged_folder(path.parent) as staging:
        save_file(copied(dict(parameters)), staging / path.name, {"format": "pt"})
