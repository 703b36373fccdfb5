"""Ends a reward's worker process with all that it has started.

Run as a script, it waits for the trainer to die, and then does so. That takes a process of its own, since a worker that
is stuck in C code can run no thread of ours.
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
    sys.stdin.read()  # The trainer holds the other end, and never writes to it.
    kill_with_children(int(sys.argv[1]))
