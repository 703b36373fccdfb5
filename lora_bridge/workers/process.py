"""The trainer's side of one worker: a process that can be killed whatever it is doing.

The process is a fresh interpreter: a fork would share the trainer's CUDA and NCCL state, and multiprocessing's spawn
would import the trainer's main module again.
"""

import asyncio
import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from lora_bridge.workers import child, watchdog

_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {child.__name__} import serve; serve(int(sys.argv[1]))"
# With these, a library that the user's code calls would take the worker for one of the trainer's ranks.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_MAX_REPLY_BYTES = 2**28


class WorkerError(Exception):
    """Reports that the user's code raised, hung or died. The message says which."""


class SharedWorkerError(WorkerError):
    """Reports that a process hung or died while it ran several calls, so any of them may be to blame."""


class Processes:
    """Starts and ends worker processes, and has a watchdog end those that outlive the trainer."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._folder = os.getcwd()
        self._lock = threading.RLock()
        self._running: set[subprocess.Popen[bytes]] = set()
        command = [sys.executable, "-P", watchdog.__file__]
        self._watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def start(self, theirs: socket.socket) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._watchdog.returncode is not None:
                raise WorkerError("its workers have been closed")
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOTSTRAP, str(theirs.fileno()), *map(str, sys.path), self._folder],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=self._folder,
                env={name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES},
                # Ctrl-C is the trainer's to handle, and a group lets us end what the user's code has started.
                start_new_session=True,
            )
            self._running.add(process)
            self._tell_watchdog(process)
            return process

    def kill(self, process: subprocess.Popen[bytes]) -> None:
        with self._lock:
            if process in self._running:
                self._running.remove(process)
                watchdog.kill_with_children(process.pid)
                self._tell_watchdog(process)
                process.wait()

    def close(self) -> None:
        if os.getpid() != self._owner:  # A fork of the trainer inherits the finalizer that calls this.
            return
        with self._lock:
            for process in list(self._running):
                self.kill(process)
            self._watchdog.kill()
            self._watchdog.communicate()

    def _tell_watchdog(self, process: subprocess.Popen[bytes]) -> None:
        assert self._watchdog.stdin is not None
        with suppress(BrokenPipeError):
            self._watchdog.stdin.write(b"%d\n" % process.pid)


class Worker:
    """Sends calls to one worker process, and matches its replies to them. It lives on the background loop."""

    _writer: asyncio.StreamWriter

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = processes.start(theirs)
        self.is_alive = True
        self._ids = itertools.count()
        self._pending: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._last_heard = 0.0

    async def connect(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket, limit=_MAX_REPLY_BYTES)
        self._listening = asyncio.create_task(self._listen(reader))

    async def call(self, request: Any, seconds: float, grace_seconds: float = 0.0) -> dict[str, Any]:
        """Returns the reply. A process that says nothing at all for `seconds` and the grace is stuck, and is killed."""
        if not self.is_alive:
            raise SharedWorkerError("its process had ended")
        key = next(self._ids)
        self._writer.write(child.encode({"id": key, "request": request, "seconds": seconds}))
        reply = self._pending[key] = asyncio.get_running_loop().create_future()
        sent = time.monotonic()
        reply.add_done_callback(asyncio.Future.exception)  # If the caller is cancelled, nobody else looks at an error.
        while not reply.done():
            left = max(sent, self._last_heard) + seconds + grace_seconds - time.monotonic()
            if left <= 0:
                self.kill(child.timed_out(seconds))
            else:
                await asyncio.wait([reply], timeout=left)
        return reply.result()

    def kill(self, reason: str | None = None) -> None:
        """Ends the process with its children, and fails the calls that it was running."""
        self.is_alive = False
        self._processes.kill(self.process)
        self._writer.close()
        error = SharedWorkerError if len(self._pending) > 1 else WorkerError
        for reply in self._pending.values():
            reply.set_exception(error(reason or f"its process died (exit status {self.process.returncode})"))
        self._pending.clear()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(OSError, ValueError):
            while (line := await reader.readline()) and self.is_alive:
                reply = json.loads(line)
                self._last_heard = time.monotonic()
                self._pending.pop(reply["id"]).set_result(reply)
        self.kill()
