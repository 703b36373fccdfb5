"""Runs a module on several ranks of this machine, as torchrun would."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def launch(module: str, *args, ranks: int, timeout: float = 600, env: dict[str, str] | None = None) -> str:
    """Runs `python -m module *args` once per rank and returns what the ranks printed, rank 0 first.

    The ranks get torchrun's variables, so `init_process_group("gloo")` works. They are plain subprocesses, since
    torchrun itself takes seconds to start. If one fails or time runs out, all are ended and the test fails.
    """
    shared = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", **(env or {})}
    command = [sys.executable, "-m", module, *map(str, args)]

    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in range(ranks)]
        processes = []
        for rank, log in enumerate(logs):
            own = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            processes.append(subprocess.Popen(command, cwd=ROOT, env=own, stdout=log, stderr=subprocess.STDOUT))
            stack.callback(_end, processes[-1])
        failure = _wait(processes, timeout)
        for process in processes:
            _end(process)
        for log in logs:
            log.seek(0)
        outputs = [log.read() for log in logs]

    if failure:
        shown = "".join(f"\n----- rank {rank} -----\n{output}" for rank, output in enumerate(outputs))
        raise AssertionError(f"{module}: {failure}{shown}")
    return "".join(outputs)


def rank_results(folder, ranks: int) -> list:
    """What each rank left in `folder` as RANK.json."""
    return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _wait(processes, timeout):
    """Returns what went wrong, or None once every rank has ended well."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in processes]
        for rank, status in enumerate(statuses):
            if status:
                return f"rank {rank} ended with status {status}"
        if None not in statuses:
            return None
        time.sleep(0.05)
    for process in processes:
        process.send_signal(signal.SIGABRT)  # faulthandler then prints where the rank was stuck
    time.sleep(1)
    return f"still running after {timeout} s"


def _end(process):
    process.kill()
    process.wait()
