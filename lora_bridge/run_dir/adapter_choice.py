"""Finds the adapter that a command is given. A run's folder stands for the same adapter in every command."""

import os
from pathlib import Path

from lora_bridge.formats.files import CONFIG_FILE, adapter_folder
from lora_bridge.run_dir.folder import ADAPTER_FOLDER, BEST_FOLDER, finished_step
from lora_bridge.run_dir.history import Checkpoint, newest_checkpoint


def find_adapter(name: str) -> Path:
    """Returns the folder of the adapter that `name` stands for: its own folder, a Hub name or a run's folder."""
    path = Path(os.path.expanduser(name))
    may_be_run = os.path.isdir(path) and not (path / CONFIG_FILE).exists()
    return (adapter_of_run(path) if may_be_run else None) or adapter_folder(name)


def adapter_of_run(folder: Path) -> Path | None:
    """Returns a run's best adapter if it keeps one, or else its last, or None if the folder holds no run's adapter."""
    checkpoint, _ = newest_checkpoint(folder, verify=False)
    if (folder / BEST_FOLDER / CONFIG_FILE).exists() and (checkpoint is None or _keeps_best(checkpoint)):
        return folder / BEST_FOLDER
    final = folder / ADAPTER_FOLDER
    if (final / CONFIG_FILE).exists() and (checkpoint is None or checkpoint.manifest.step <= finished_step(folder)):
        return final
    return checkpoint.folder if checkpoint else None


def _keeps_best(checkpoint: Checkpoint) -> bool:
    """Returns whether the run kept best/ up to this checkpoint. If it went on without, best/ is out of date."""
    settings = checkpoint.manifest.run.settings
    return bool(settings.get("train.keep_best") or settings.get("train.patience"))
