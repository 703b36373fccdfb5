"""checkpoint.json: which run and step a checkpoint belongs to, and the checksums of its files."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from lora_bridge.errors import UserError

MANIFEST_FILE = "checkpoint.json"
FORMAT_VERSION = 1


class DamagedCheckpointError(Exception):
    """A checkpoint cannot be used. The message names the file and what is wrong with it."""


class RunIdentity(BaseModel, frozen=True):
    """Identifies a run: the recipe's values by dotted key, and fingerprints of its data and model, where known."""

    settings: dict[str, Any]
    data_fingerprint: str | None = None
    base_fingerprint: str | None = None
    fields_fingerprint: str | None = None  # of the columns that a reward function can read
    data_version: int = 1  # of the rules by which rows became tokens
    num_steps: int | None = None  # which train.epochs leaves open until the data is read
    best_fingerprint: str | None = None  # of how the best held-out result is measured and kept, if it is followed


class BestResult(BaseModel, frozen=True):
    """The best held-out result of a run so far, and the evaluations that have not beaten it."""

    step: int
    metric: str
    value: float
    higher_is_better: bool
    last_evaluated: int
    evaluations_since: int = 0


class Manifest(BaseModel, frozen=True):
    """The content of checkpoint.json. `files` maps each other file's name to its SHA-256."""

    step: int
    last_good_step: int  # The steps after this one were skipped.
    num_updates: int
    run: RunIdentity
    best: BestResult | None = None
    files: dict[str, str] = {}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Writes checkpoint.json, with the checksum of every file that is already in `folder`, unless it has its own."""
    files = manifest.files or {path.name: _file_checksum(path) for path in sorted(folder.iterdir())}
    content = manifest.model_dump() | {"files": files}
    document = {"format_version": FORMAT_VERSION, "sha256": _checksum(content), "checkpoint": content}
    (folder / MANIFEST_FILE).write_text(json.dumps(document, indent=2) + "\n")


def read_manifest(folder: Path) -> Manifest:
    """Reads and verifies checkpoint.json. A newer format is a UserError, so that it is not taken for damage."""
    try:
        document = json.loads((folder / MANIFEST_FILE).read_bytes())
        version = document["format_version"]
        if version == FORMAT_VERSION and _checksum(document["checkpoint"]) == document["sha256"]:
            return Manifest.model_validate(document["checkpoint"])
    except OSError as error:
        raise DamagedCheckpointError(f"{MANIFEST_FILE}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedCheckpointError(f"{MANIFEST_FILE} is cut short or garbled") from None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{folder} has format {version}, and this lora_bridge reads {FORMAT_VERSION}. Upgrade it.")
    raise DamagedCheckpointError(f"{MANIFEST_FILE} does not match its checksum")


def verify_files(folder: Path, manifest: Manifest) -> None:
    """Raises DamagedCheckpointError unless every file matches its checksum."""
    for name, expected in manifest.files.items():
        try:
            actual = _file_checksum(folder / name)
        except OSError as error:
            raise DamagedCheckpointError(f"{name}: {error.strerror}") from None
        if actual != expected:
            raise DamagedCheckpointError(f"{name} does not match its checksum")


def _checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
