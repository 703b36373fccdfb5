"""The hidden folders in which output is prepared, and the removal of those that a killed process has left.

A work folder holds a lock for as long as its process lives, which tells it from a leftover.
"""

import fcntl
import json
import os
import re
import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

# A checkpoint that is being deleted gets the ending "removed".
_NAME = re.compile(r"\.(?P<target>.*)\.partial-(?:[0-9a-f]{8}|removed)", re.DOTALL)
_LOCK_FILE = ".lock"
_MOVES_FILE = ".moves.json"


@contextmanager
def work_folder(place: Path, target: str) -> Iterator[Path]:
    """Yields a new hidden folder in `place` for the output called `target`, and removes it afterwards."""
    work, lock = _create(place, target)
    try:
        with lock:
            try:
                yield work
            finally:
                _undo_moves(work)
    finally:
        shutil.rmtree(work, ignore_errors=True)


@contextmanager
def undoing_moves(work: Path, paths: list[Path]) -> Iterator[None]:
    """Lets the block move `paths` into the folder that holds `work`. If it does not finish, they are deleted there."""
    (work / _MOVES_FILE).write_text(json.dumps({path.name: _stamp(path) for path in paths}))
    yield
    (work / _MOVES_FILE).unlink()


def remove_leftovers(place: Path, target: str | None = None) -> list[Path]:
    """Removes the work folders in `place` whose process has ended, or only those for `target`. Returns the others."""
    try:
        names = os.listdir(place)
    except OSError:
        return []
    matches = filter(None, map(_NAME.fullmatch, names))
    folders = [place / match[0] for match in matches if target in (None, match["target"])]
    return [work for work in folders if work.is_dir() and not work.is_symlink() and not _remove_if_abandoned(work)]


def _create(place: Path, target: str) -> tuple[Path, BinaryIO]:
    """Makes a work folder, and returns it with its open, locked lock file.

    Until it is locked, another process may remove it as a leftover. It is then made again.
    """
    while True:
        work = place / f".{target}.partial-{uuid.uuid4().hex[:8]}"
        work.mkdir(parents=True)
        try:
            lock = (work / _LOCK_FILE).open("ab", buffering=0)
        except FileNotFoundError:
            continue
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if (work / _LOCK_FILE).exists():
            with suppress(OSError):  # A full disk is reported by the writes that follow.
                lock.write(f"{os.getpid()} {socket.gethostname()}".encode())
            return work, lock
        lock.close()


def _remove_if_abandoned(work: Path) -> bool:
    try:
        with (work / _LOCK_FILE).open("a+b") as lock:
            if _is_held(lock):
                return False
            _undo_moves(work)
            shutil.rmtree(work, ignore_errors=True)
    except OSError:  # It is another user's, or has just gone.
        return not work.exists()
    shutil.rmtree(work, ignore_errors=True)  # NFS keeps a folder while a file in it is open.
    return True


def _is_held(lock: BinaryIO) -> bool:
    """Tells whether another process holds `lock`, and takes it if not.

    On a file system without locks, it goes by whether the process that the file names may still be running.
    """
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        lock.seek(0)
        process, _, host = lock.read().decode(errors="replace").partition(" ")
        return process.isdecimal() and (host != socket.gethostname() or psutil.pid_exists(int(process)))
    return False


def _undo_moves(work: Path) -> None:
    """Deletes what an unfinished `undoing_moves` block has moved, unless someone has changed it since."""
    with suppress(OSError, ValueError):
        stamps = json.loads((work / _MOVES_FILE).read_bytes())
        for path in work.parent.iterdir():
            if path.name not in stamps or stamps[path.name] != _stamp(path):
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]
