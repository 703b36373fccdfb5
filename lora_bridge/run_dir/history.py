"""A run's checkpoints/ folder: finding the newest whole checkpoint, and removing old ones."""

import re
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from lora_bridge.run_dir.manifest import DamagedCheckpointError, Manifest, read_manifest, verify_files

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


def set_aside(folder: Path) -> None:
    """Renames a damaged checkpoint, to free its name. It is kept, since the disk's fault may be temporary."""
    names = (folder.with_name(f"{folder.name}.damaged-{number}") for number in count(1))
    folder.rename(next(name for name in names if not name.exists()))


def keep_newest(output_dir: Path, number: int) -> None:
    """Removes all but the newest `number` checkpoints."""
    for _, folder in _newest_first(output_dir)[number:]:
        # Renamed first, so that a kill leaves something that the next start sweeps up, not a damaged checkpoint.
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.partial-removed")), ignore_errors=True)


def _newest_first(output_dir: Path) -> list[tuple[int, Path]]:
    folders = (output_dir / CHECKPOINTS_FOLDER).glob("step-*")
    matches = ((re.fullmatch(r"step-([0-9]{6,})", folder.name), folder) for folder in folders)
    return sorted(((int(match[1]), folder) for match, folder in matches if match), reverse=True)
