"""Ends a worker process with all that it has started.

Run as a script, it waits for the trainer to die, and then ends the workers that are left. That takes a process of
its own, since a worker that is stuck in C code can run no thread of ours.
"""

import os
import signal
import sys
from contextlib import suppress

import psutil


def kill_with_children(pid: int) -> None:
    """Kills the process group that `pid` leads, and those of its descendants that have left the group."""
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    # The trainer writes a worker's id when it starts, and again when it has ended. The pipe closes with the trainer.
    running: set[int] = set()
    for line in sys.stdin:
        running ^= {int(line)}
    for pid in running:
        kill_with_children(pid)
