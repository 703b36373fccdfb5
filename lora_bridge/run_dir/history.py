"""A run's checkpoints/ folder: finding the newest whole checkpoint, and removing old ones."""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from lora_bridge.formats.staging import staged_folder
from lora_bridge.run_dir.manifest import DamagedCheckpointError, Manifest, read_manifest, verify_files, write_manifest

CHECKPOINTS_FOLDER = "checkpoints"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest


def checkpoint_folder(output_dir: Path, step: int) -> Path:
    return output_dir / CHECKPOINTS_FOLDER / f"step-{step:06d}"


def newest_checkpoint(output_dir: Path, *, verify: bool = True) -> tuple[Checkpoint | None, dict[Path, str]]:
    """Returns the newest undamaged checkpoint, and what is wrong with each newer one.

    With `verify` it also checks every file's checksum, which reads the tensors.
    """
    damaged = {}
    for step, folder in _newest_first(output_dir):
        try:
            manifest = read_manifest(folder)
            if manifest.step != step:
                raise DamagedCheckpointError(f"it holds step {manifest.step}")
            if verify:
                verify_files(folder, manifest)
        except DamagedCheckpointError as error:
            damaged[folder] = str(error)
        else:
            return Checkpoint(folder, manifest), damaged
    return None, damaged


def amend_manifest(folder: Path, **fields: Any) -> None:
    """Replaces fields of a saved checkpoint's manifest. Its other files stay as they are."""
    manifest = read_manifest(folder).model_copy(update=fields)
    with staged_folder(folder) as staging:
        write_manifest(staging, manifest)


def set_aside(folder: Path, why: str) -> Path:
    """Renames a folder to NAME.WHY-1 or the next free number, and returns that. It frees the name and loses nothing."""
    names = (folder.with_name(f"{folder.name}.{why}-{number}") for number in count(1))
    return folder.rename(next(name for name in names if not name.exists()))


def keep_newest(output_dir: Path, number: int) -> None:
    """Removes all but the newest `number` checkpoints, and those from which a resumed run would take its best/."""
    checkpoints = _newest_first(output_dir)
    best_steps = set()
    for _, folder in checkpoints[:number]:
        with suppress(DamagedCheckpointError):
            if best := read_manifest(folder).best:
                best_steps.add(best.step)
    for folder in [folder for step, folder in checkpoints[number:] if step not in best_steps]:
        # Renamed first, so that a kill leaves something that the next start sweeps up, not a damaged checkpoint.
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.partial-removed")), ignore_errors=True)


def _newest_first(output_dir: Path) -> list[tuple[int, Path]]:
    folders = (output_dir / CHECKPOINTS_FOLDER).glob("step-*")
    matches = ((re.fullmatch(r"step-([0-9]{6,})", folder.name), folder) for folder in folders)
    return sorted(((int(match[1]), folder) for match, folder in matches if match), reverse=True)
