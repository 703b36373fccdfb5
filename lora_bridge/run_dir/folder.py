"""A run's output_dir: its lock, its logs and its final adapter. Only the first rank comes here. No torch."""

import errno
import fcntl
import json
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lora_bridge.errors import UserError
from lora_bridge.formats.work_folders import remove_leftovers
from lora_bridge.run_dir.history import CHECKPOINTS_FOLDER
from lora_bridge.run_dir.saved_recipe import RECIPE_FILE
from lora_bridge.terminal import show

ADAPTER_FOLDER = "adapter"
BEST_FOLDER = "best"
METRICS_FILE = "metrics.jsonl"
SAMPLES_FILE = "samples.jsonl"
_STEP_LOGS = (METRICS_FILE, SAMPLES_FILE)
_LOG_START = b'{"step": '
# Each line of a run's log has this key, which another program's is unlikely to have.
_LOG_MARKS = {METRICS_FILE: b'"step_seconds": ', SAMPLES_FILE: b'"truncated": '}
_MAX_LINE_BYTES = 1 << 24
# Sorts after the adapter's own files, so it is the last to be replaced.
_FINISHED_FILE = "training.json"
_DISK_ADVICE = "Earlier checkpoints are whole. Free some space or fix the folder, then run the same command."


@contextmanager
def claim_folder(folder: Path) -> Iterator[None]:
    """Makes the folder, proves that it can be written, and keeps other runs out. The lock ends with the process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a+b", buffering=0)
    except OSError as error:
        raise _unwritable(folder, error) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            owner = lock.read(200).decode(errors="replace").strip() or "just starting"
            raise UserError(
                f"Another run is using {folder} ({owner}). Stop it, or choose another output_dir."
            ) from None
        except OSError as error:
            show(f"{folder} cannot be locked ({error.strerror}): start no second run in it.", file=sys.stderr)
        try:
            lock.truncate(0)
            lock.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
            for place in filter(Path.exists, (folder, folder / CHECKPOINTS_FOLDER, folder / ADAPTER_FOLDER)):
                remove_leftovers(place)
                with tempfile.TemporaryFile(dir=place, buffering=0) as probe:
                    probe.write(bytes(4096))
        except OSError as error:
            raise _unwritable(folder, error) from None
        yield


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turns a failed write in the block into a UserError that says how to continue the run."""
    try:
        yield
    except (OSError, UserError) as error:
        cause = f"Cannot write to {folder}: {error}" if isinstance(error, OSError) else error
        raise UserError(f"{cause}\n{_DISK_ADVICE}") from None


@contextmanager
def explain_full_disk() -> Iterator[None]:
    """Turns a full or read-only disk into a UserError, whichever file the block was writing."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            raise
        raise UserError(f"Cannot write {error.filename or 'a file'}: {error.strerror}.\n{_DISK_ADVICE}") from None


def refuse_foreign_logs(folder: Path, *, has_checkpoint: bool) -> None:
    """Refuses a file that has a log's name and that no run wrote, since the run would truncate it.

    A run writes its recipe before its logs, and starts each of their lines with the step. Before a first checkpoint
    the whole file would go, so its first line is looked at more closely.
    """
    try:
        for path in filter(Path.is_file, (folder / name for name in _STEP_LOGS)):
            with path.open("rb") as file:
                line = file.readline(_MAX_LINE_BYTES)
            start = line[: len(_LOG_START)].rstrip(b"\0")  # A power cut can leave zeros.
            is_marked = _LOG_MARKS[path.name] in line or not line.endswith(b"\n")
            is_ours = _LOG_START.startswith(start) and (has_checkpoint or (is_marked and _has_full_recipe(folder)))
            if start and not is_ours:
                raise UserError(
                    f"{path} would be overwritten: a run keeps its log under that name. "
                    "Move it away, or choose another output_dir."
                )
    except OSError as error:
        raise _unwritable(folder, error) from None


def rewind_logs(folder: Path, step: int) -> None:
    """Drops the lines of later steps, which will be run again, and a last line that was cut short."""
    for path in filter(Path.is_file, (folder / name for name in _STEP_LOGS)):
        with path.open("r+b") as file:
            file.truncate(_length_up_to(step, file) if step else 0)


def sync_logs(folder: Path) -> None:
    """Flushes the logs to the disk."""
    for path in filter(Path.is_file, (folder / name for name in _STEP_LOGS)):
        with path.open("ab") as file:
            os.fsync(file.fileno())


def publish_adapter(folder: Path, checkpoint: Path, step: int, name: str = ADAPTER_FOLDER) -> None:
    """Copies the checkpoint's adapter to the subfolder `name`. In adapter/, that marks the run as finished.

    An earlier adapter stays until the copy is whole.
    """
    from lora_bridge.formats.files import CARD_FILE, CONFIG_FILE, TEMPLATE_FILE, WEIGHTS_FILE  # This imports torch.
    from lora_bridge.formats.replacing import staged_adapter

    optional = [file for file in (TEMPLATE_FILE, CARD_FILE) if (checkpoint / file).exists()]
    with staged_adapter(folder / name) as staging:
        for file in (CONFIG_FILE, WEIGHTS_FILE, *optional):
            shutil.copyfile(checkpoint / file, staging / file)
        (staging / _FINISHED_FILE).write_text(json.dumps({"format_version": 1, "step": step}) + "\n")


def finished_step(folder: Path) -> int:
    """Returns the step at which adapter/ was written, or 0 if there is none."""
    adapter = folder / ADAPTER_FOLDER
    if not any(adapter.glob("[!.]*")):
        return 0
    try:
        return int(json.loads((adapter / _FINISHED_FILE).read_bytes())["step"])
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{adapter} would be overwritten. Move it away, or choose another output_dir.") from None


def _has_full_recipe(folder: Path) -> bool:
    path = folder / RECIPE_FILE
    return path.is_file() and path.read_bytes().startswith(b"format_version:")


def _unwritable(folder: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write to output_dir {folder}: {error}. Fix that, or choose another output_dir.")


def _length_up_to(step: int, lines: Iterable[bytes]) -> int:
    """Returns the number of bytes up to the end of the last whole line of `step` or an earlier one."""
    length = position = 0
    for line in lines:
        position += len(line)
        with suppress(ValueError, KeyError, TypeError):
            if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                length = position
    return length
