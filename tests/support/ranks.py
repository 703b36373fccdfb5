"""Runs a test's code in other processes: on several ranks, or apart from pytest because it changes its process.

    two_ranks = Ranks(2, prepare=MEGATRON)

    @two_ranks                                    # The body runs on each rank. Its arguments are pickled.
    def test_something(tmp_path): ...

    def test_something_else():                    # Or call a function, and get what each rank returned.
        first, second = two_ranks.run("tests.engines.checks:train", tp=2)

A function can be named by a string, so that pytest's own process never imports a module that needs Megatron. An
exception on any rank fails the test with that rank's traceback. What the ranks print goes to the test's stdout.

Imports take far longer than most checks. So one server process imports once for the whole session, and the ranks are
forks of it (see `rank_server.py`). They serve one test module, and are replaced after a failure.
"""

import ast
import functools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from tests.support.rank_server import Call, Group

ROOT = Path(__file__).resolve().parents[2]
HAS_BRIDGE = find_spec("megatron") is not None and find_spec("megatron.bridge") is not None

TRANSFORMERS = "tests.support.preload:import_transformers"
MEGATRON = "tests.support.preload:import_megatron"

# A server outlives the test that starts it, so it must not get the variables which that test has set.
_SESSION_ENVIRONMENT = dict(os.environ)


@dataclass(frozen=True)
class Ranks:
    """Describes the processes that run a check. None is started before the first call."""

    size: int = 1
    # A function that the server calls before it forks. MEGATRON turns the CPU runtime on.
    prepare: str | None = TRANSFORMERS
    # Whether the ranks join a process group first. They get torchrun's variables either way.
    join: bool = True
    # Whether each call gets new processes, for code that leaves them changed.
    fresh: bool = False
    # Whether each rank takes a GPU. A fork cannot inherit CUDA, so `prepare` is then not called.
    gpus: bool = False
    # Variables that must be set before any import. Each distinct value needs a server of its own.
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float = 600

    def run(self, function: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls `function`, or "module:function", on every rank, and returns the results in the ranks' order.

        The call sees the test's current environment variables and working directory.
        """
        __tracebackhide__ = True
        name = function if isinstance(function, str) else f"{function.__module__}:{function.__name__}"
        group = Group(self.size, self.join, self.gpus)
        environment = {**os.environ, **self._variables()}
        call = Call(group, name, pickle.dumps((args, kwargs)), environment, os.getcwd(), self.fresh, self.timeout)
        key = self._server_key()
        if key not in _servers:
            _servers[key] = _Server(key[0], _SESSION_ENVIRONMENT | self._variables())
        try:
            reply = _servers[key].ask(call)
        except BaseException:  # After an interrupt, the next call would be given this one's reply.
            _servers.pop(key).close()
            raise
        print(reply.output, end="")
        if reply.failure:
            raise AssertionError(f"{name} failed.\n{reply.failure}")
        return [pickle.loads(result) for result in reply.results]

    def __call__(self, test: Callable[..., None]) -> Callable[..., None]:
        """Decorates a test, so that its body runs on every rank."""

        @functools.wraps(test)
        def run_on_ranks(**arguments: Any) -> None:
            __tracebackhide__ = True
            self.run(test, **arguments)

        run_on_ranks.body_for_ranks = test
        return run_on_ranks

    def close(self) -> None:
        """Ends the server before the session does. One that no later test will use only takes memory."""
        if server := _servers.pop(self._server_key(), None):
            server.close()

    def _server_key(self) -> tuple:
        return (None if self.gpus else self.prepare, *sorted(self._variables().items()))

    def _variables(self) -> dict[str, str]:
        devices = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if self.gpus else {"CUDA_VISIBLE_DEVICES": ""}
        network = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        return {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **network, **devices, **self.env}


def checks_in(*modules: str) -> list[str]:
    """Lists the `check_*` functions of modules as "module:function", without importing them."""
    names = []
    for module in modules:
        tree = ast.parse(ROOT.joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8"))
        functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
        checks = [f"{module}:{name}" for name in functions if name.startswith("check_")]
        assert checks, f"{module} has no check_* function"
        names += checks
    return names


def check_id(check: str) -> str:
    """Shortens "module:check_name" to "name", for `parametrize(..., ids=check_id)`."""
    return check.partition(":check_")[2]


def stop_ranks() -> None:
    """Ends all ranks, and keeps the servers."""
    for server in _servers.values():
        server.ask(None)


def stop_servers() -> None:
    """Ends all servers, with their ranks."""
    while _servers:
        _servers.popitem()[1].close()


class _Server:
    """The test's end of the connection to one `rank_server` process."""

    def __init__(self, prepare: str | None, environment: Mapping[str, str]) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-m", "tests.support.rank_server", str(theirs.fileno()), prepare or ""]
            self._process = subprocess.Popen(command, cwd=ROOT, env=environment, pass_fds=[theirs.fileno()])

    def ask(self, call: Call | None) -> Any:
        try:
            self._connection.send(call)
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise AssertionError(f"The rank server ended with status {self._process.wait()}. See stderr.") from None

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()
        self._connection.close()


_servers: dict[tuple, _Server] = {}
