"""Shows a user's mistake once, whichever of torchrun's processes meet it."""

import fcntl
import json
import os
import sys
import time
from pathlib import Path

from lora_bridge.distributed import launch_rank
from lora_bridge.terminal import show


def report_error(message: str) -> None:
    """Prints `message`, unless another of torchrun's workers has printed the same."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    # torchrun gives each worker .../attempt_N/LOCAL_RANK/error.json. The attempt's folder is new and is shared.
    if not Path(error_file).match("attempt_*/*/error.json"):
        _print(message)
        return
    try:
        _leave_for_torchrun(message, Path(error_file))
        _print_once(message, Path(error_file).parents[1] / "reported_errors.jsonl")
    except OSError:
        _print(message)


def _print(message: str) -> None:
    rank = launch_rank()
    show(f"error{'' if rank == 0 else f' (rank {rank})'}: {message}", file=sys.stderr)


def _print_once(message: str, record: Path) -> None:
    with record.open("a+") as file:
        # Held while printing: were another worker to exit first, torchrun might end this one before it has printed.
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        line = json.dumps(message) + "\n"
        if line not in file.readlines():
            _print(message)
            file.write(line)


def _leave_for_torchrun(message: str, error_file: Path) -> None:
    """Puts the message at the end of the long report that torchrun prints after a failure, where the user looks."""
    details = {"py_callstack": message, "timestamp": str(int(time.time()))}
    # torchrun may end this worker at any moment, and fails on a file that is half written.
    partial = error_file.with_suffix(".partial")
    partial.write_text(json.dumps({"message": {"message": message, "extraInfo": details}}))
    partial.replace(error_file)
