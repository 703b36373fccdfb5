"""Writes a folder so that a crash never leaves half a file in it."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from lora_bridge.errors import UserError


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files become `folder`'s once they are whole and on disk.

    A new `folder` appears all at once. In one that exists, files are replaced one by one, and others stay.
    """
    exists = folder.is_dir()
    staging = (folder if exists else folder.parent) / f".{folder.name}.partial-{uuid.uuid4().hex[:8]}"
    try:
        staging.mkdir(parents=True)
        yield staging
        for path in (*staging.rglob("*"), staging):
            if path.is_file():
                # safetensors makes files that only their owner can read. The new folder's mode shows the umask.
                with suppress(PermissionError):  # some network file systems have no modes
                    path.chmod(staging.stat().st_mode & 0o666)
            _sync(path)
        if exists:
            for path in sorted(staging.iterdir()):
                path.replace(folder / path.name)
        else:
            staging.rename(folder)
        _sync(staging.parent)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {folder}: {error}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def require_vacant(folder: Path) -> None:
    """Refuses a `folder` that is not new or empty, so that a command cannot overwrite anything, even its own input."""
    try:
        taken = os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir()))
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error}") from None
    if taken:
        raise UserError(f"{folder} exists and is not an empty folder. Name a new one: nothing is overwritten.")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
