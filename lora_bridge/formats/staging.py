"""Writes a folder so that a crash never leaves half a file in it, and nothing of the user's is lost."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path

from safetensors import SafetensorError

from lora_bridge.errors import UserError
from lora_bridge.formats.work_folders import remove_leftovers, undoing_moves, work_folder


@contextmanager
def staged_folder(folder: Path, *, vacant: bool = False) -> Iterator[Path]:
    """Yields an empty folder, whose files become `folder`'s once they are whole and on disk.

    A new `folder` appears all at once. In one that exists, files are replaced one by one, and others stay. With
    `vacant`, it must be new or empty, and the next writer empties it again if this one is killed between two files.
    """
    try:
        _remove_leftovers_of(folder)
        exists = folder.is_dir()
        with work_folder(folder if exists else folder.parent, folder.name) as work:
            staging = work / "files"
            staging.mkdir()
            yield staging
            _make_durable(staging)
            if vacant:
                _refuse_taken(folder, own=work)
            if exists:
                paths = sorted(staging.iterdir())
                with undoing_moves(work, paths) if vacant else nullcontext():
                    for path in paths:
                        path.replace(folder / path.name)
            else:
                staging.rename(folder)
            _sync(work.parent)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {folder}: {error}") from None


@contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """Makes `folder`, and lets one process at a time into the block, for ranks that all write the same files there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error}") from None
    try:
        with suppress(OSError):  # Where a folder cannot be locked, each file is still replaced whole.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def require_vacant(folder: Path) -> None:
    """Refuses a `folder` that is not new or empty, so that a command cannot overwrite anything, even its own input.

    What a killed command has left there does not count, and is removed.
    """
    try:
        if in_use := _remove_leftovers_of(folder):
            raise UserError(
                f"Another process is writing {folder}. Wait for it, or name a new folder. "
                f"If none is, delete {in_use[0]}."
            )
        _refuse_taken(folder)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error}") from None


def keep_original(path: Path) -> Path:
    """Copies a file that is about to be replaced to NAME.original.EXT, or else NAME.original-2.EXT and so on.

    Returns the copy, which may be an earlier one with the same content.
    """
    names = (f"{path.stem}.original{f'-{number}' if number > 1 else ''}{path.suffix}" for number in count(1))
    copies = map(path.with_name, names)
    content = path.read_bytes()
    copy = next(c for c in copies if not os.path.lexists(c) or (c.is_file() and c.read_bytes() == content))
    if not copy.exists():
        with staged_folder(path.parent) as staging:
            shutil.copyfile(path, staging / copy.name)
    return copy


def _remove_leftovers_of(folder: Path) -> list[Path]:
    """Removes the work folders that ended processes left for `folder`, and returns those still in use.

    They lie beside `folder` if it was new, and otherwise in it.
    """
    return remove_leftovers(folder.parent, folder.name) + remove_leftovers(folder)


def _refuse_taken(folder: Path, own: Path | None = None) -> None:
    if os.path.lexists(folder) and (not folder.is_dir() or any(path != own for path in folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Name a new one: nothing is overwritten.")


def _make_durable(staging: Path) -> None:
    for path in (*staging.rglob("*"), staging):
        if path.is_file():
            # safetensors makes files that only their owner can read. The new folder's mode shows the umask.
            with suppress(PermissionError):  # some network file systems have no modes
                path.chmod(staging.stat().st_mode & 0o666)
        _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
