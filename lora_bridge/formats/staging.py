"""Writing a folder so that a crash never leaves half a file in it."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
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
        files = sorted(staging.iterdir())
        for path in (*files, staging):
            _sync(path)
        if exists:
            for path in files:
                path.replace(folder / path.name)
        else:
            staging.rename(folder)
        _sync(staging.parent)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {folder}: {error}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
