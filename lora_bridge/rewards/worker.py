"""Runs one reward function in a process of its own, which can be killed whatever it is doing.

The process is a fresh interpreter: a fork would share the trainer's CUDA and NCCL state, and multiprocessing's spawn
would import the trainer's main module again. The two ends exchange JSON, one answer at a time.
"""

import json
import os
import subprocess
import sys
import traceback
import weakref
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from lora_bridge.errors import UserError
from lora_bridge.rewards import watchdog
from lora_bridge.rewards.answer import Answer
from lora_bridge.rewards.functions import RewardFunction, import_function

_IMPORT_SECONDS = 300.0
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
# With these, a library that the reward uses would take the worker for one of the trainer's ranks.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class WorkerError(Exception):
    """Reports that the reward function raised, hung or died. The message says which."""


class Worker:
    """Calls a reward function in a child process. After a hang or a crash, the next call starts a new process."""

    def __init__(self, spec: str, timeout_seconds: float) -> None:
        self._spec = spec
        self._timeout_seconds = timeout_seconds
        self._folder = os.getcwd()
        self.needs_label: bool = self._start()

    def __call__(self, answer: Answer) -> float:
        if not self._stop.alive or self._process.poll() is not None:
            self._stop()
            self._start()
        return self._request(vars(answer), self._timeout_seconds)

    def close(self) -> None:
        self._stop()

    def _start(self) -> bool:
        """Starts the process, has it import the function, and returns whether the function needs a label."""
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOTSTRAP, str(theirs.fileno()), *map(str, sys.path), self._folder],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=self._folder,
                env={name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES},
                # Ctrl-C is the trainer's to handle, and a group lets us end what the function has started.
                start_new_session=True,
            )
        watcher = subprocess.Popen(
            [sys.executable, "-P", watchdog.__file__, str(self._process.pid)],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self._stop = weakref.finalize(self, _kill, self._process, watcher, self._connection, os.getpid())
        try:
            return self._request({"spec": self._spec}, _IMPORT_SECONDS)
        except WorkerError:
            self._stop()
            raise

    def _request(self, message: Mapping[str, Any], seconds: float) -> Any:
        encoded = json.dumps(message, default=_as_json).encode()
        reply = None
        try:
            self._connection.send_bytes(encoded)
            if not self._connection.poll(seconds):
                raise WorkerError(f"gave no result within {seconds:g} s, and was stopped")
            reply = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self._stop()
            raise WorkerError(f"its process died (exit status {self._process.returncode})") from None
        finally:
            if reply is None:  # Also after Ctrl-C: a late reply must not pass for the next answer's.
                self._stop()
        if "error" in reply:
            raise WorkerError(reply["error"])
        return reply["result"]


def _kill(
    process: subprocess.Popen[bytes], watcher: subprocess.Popen[bytes], connection: Connection, owner: int
) -> None:
    if os.getpid() == owner:  # A fork of the trainer inherits this finalizer.
        watchdog.kill_with_children(process.pid)
        watcher.kill()
        watcher.communicate()
        process.wait()
    connection.close()


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def serve(descriptor: int) -> None:
    """Runs in the child process: loads the function, then grades answers until the trainer closes the pipe."""
    os.set_inheritable(descriptor, False)
    del sys.argv[1:]
    connection = Connection(descriptor)
    os.register_at_fork(after_in_child=connection.close)  # A fork would hide this process's death from the trainer.
    pid = os.getpid()
    function = None
    with suppress(EOFError, OSError):
        while True:
            request = json.loads(connection.recv_bytes())
            reply: dict[str, Any]
            failure = None
            try:
                if function is None:
                    function = RewardFunction(import_function(request["spec"]))
                    reply = {"result": function.needs_label}
                else:
                    reply = {"result": function(Answer(**request))}
            except BaseException as error:  # Graders that run sampled code meet SystemExit too.
                failure = error
                reply = {"error": _describe(error)}
            if os.getpid() != pid:
                _exit_fork(failure)
            connection.send_bytes(json.dumps(reply).encode())
    watchdog.kill_with_children(pid)


def _exit_fork(failure: BaseException | None) -> NoReturn:
    """Ends a process that the reward function forked, once it returns or raises, with Python's usual exit status."""
    if isinstance(failure, SystemExit):
        os._exit(failure.code if isinstance(failure.code, int) else int(failure.code is not None))
    os._exit(int(failure is not None))


def _describe(error: BaseException) -> str:
    """Returns an exception as one line, with the place in the user's code that raised it."""
    if isinstance(error, UserError):
        return str(error)
    ours = (os.path.dirname(__file__), "<frozen", os.path.dirname(os.__file__) + "/importlib")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error!s:.500}{where}"
