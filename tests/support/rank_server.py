"""The process behind `ranks.Ranks`. It imports the slow packages once, forks ranks, and passes calls on to them."""

import faulthandler
import fcntl
import multiprocessing.util
import os
import pickle
import pkgutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import NamedTuple
from unittest import mock

# After one rank fails, the others get this long to report. They may be waiting for it in a collective.
_GRACE_SECONDS = 1
_STARTING_ENVIRONMENT = dict(os.environ)


class Group(NamedTuple):
    """Calls with an equal group run on the same ranks."""

    size: int
    join: bool
    gpus: bool


class Call(NamedTuple):
    group: Group
    function: str
    arguments: bytes  # They stay pickled in the server, which must not import what they refer to.
    environment: dict[str, str]
    directory: str
    fresh: bool
    timeout: float


class Reply(NamedTuple):
    results: list[bytes]
    failure: str
    output: str


class RunningRanks:
    """The processes of one group, each with a connection and a file that holds what it prints."""

    def __init__(self, group: Group) -> None:
        self._processes, self._connections, self._logs = [], [], []
        port = _free_port()
        for rank in range(group.size):
            ours, theirs = multiprocessing.Pipe()
            log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
            fcntl.fcntl(log, fcntl.F_SETFL, os.O_APPEND)  # The rank then writes from the start once it is emptied.
            multiprocessing.util.register_after_fork(ours, Connection.close)  # A rank ends if the server is killed.
            arguments = (group, rank, port, theirs, log.fileno())
            process = multiprocessing.get_context("fork").Process(target=_serve_as_rank, args=arguments)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._connections.append(ours)
            self._logs.append(log)

    def run(self, call: Call) -> Reply:
        for connection in self._connections:
            connection.send(call)
        results, failures = {}, []
        pending = {connection: rank for rank, connection in enumerate(self._connections)}
        deadline = time.monotonic() + call.timeout
        while pending and (ready := wait(list(pending), deadline - time.monotonic())):
            for connection in ready:
                rank = pending.pop(connection)
                results[rank], failure = self._receive(rank)
                if failure:
                    failures.append(f"----- rank {rank} -----\n{failure}")
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if pending and not failures:
            failures.append(f"Ranks {list(pending.values())} were still running after {call.timeout} s.")
            self._print_stacks(list(pending.values()))
        return Reply([results[rank] for rank in sorted(results)], "\n".join(failures), self._take_output())

    def stop(self) -> None:
        for process, connection, log in zip(self._processes, self._connections, self._logs, strict=True):
            try:
                os.killpg(process.pid, signal.SIGKILL)  # The rank leads a group, with whatever it has started.
            except ProcessLookupError:
                process.kill()
            process.join()
            connection.close()
            log.close()

    def _receive(self, rank: int) -> tuple[bytes, str]:
        try:
            return self._connections[rank].recv()
        except (EOFError, ConnectionError):
            self._processes[rank].join(_GRACE_SECONDS)
            return b"", f"The process ended with status {self._processes[rank].exitcode}."

    def _print_stacks(self, ranks: list[int]) -> None:
        for rank in ranks:
            os.kill(self._processes[rank].pid, signal.SIGABRT)  # faulthandler then prints where it was stuck.
        for rank in ranks:
            self._processes[rank].join(10)

    def _take_output(self) -> str:
        outputs = []
        for log in self._logs:
            log.seek(0)
            outputs.append(log.read())
            log.truncate(0)
        if len(outputs) == 1:
            return outputs[0]
        return "".join(f"----- rank {rank} -----\n{output}" for rank, output in enumerate(outputs) if output)


def serve(connection: Connection) -> None:
    """Answers calls until SIGTERM, or until the test's process is gone. None in place of a call ends all ranks."""
    running: dict[Group, RunningRanks] = {}

    def stop(*groups: Group) -> None:
        for group in running.keys() & groups:
            running.pop(group).stop()

    try:
        while True:
            call = connection.recv()
            if call is None:
                stop(*running)
                connection.send(None)
                continue
            if call.fresh:
                stop(call.group)
            if call.group not in running:
                running[call.group] = RunningRanks(call.group)
            reply = running[call.group].run(call)
            if call.fresh or reply.failure:
                stop(call.group)
            connection.send(reply)
    except (EOFError, KeyboardInterrupt):
        pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        stop(*running)


def refuse(connection: Connection, failure: str) -> None:
    """Answers every call with `failure`. A new server for each would repeat the slow imports, and fail again."""
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            connection.recv()
            connection.send(Reply([], failure, ""))


def _serve_as_rank(group: Group, rank: int, port: int, connection: Connection, log: int) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    faulthandler.enable()
    multiprocessing.set_start_method(None, force=True)  # Forking set it, and the code under test may want its own.
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    variables |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(group.size))
    os.environ.update(variables)
    tests_environment = _STARTING_ENVIRONMENT
    if group.join:
        _join_process_group(rank, group.gpus)
    while True:
        call = connection.recv()
        try:
            os.chdir(call.directory)
            _follow_environment(tests_environment, call.environment)
            tests_environment = call.environment
            function = pkgutil.resolve_name(call.function)
            args, kwargs = pickle.loads(call.arguments)
            result = getattr(function, "body_for_ranks", function)(*args, **kwargs)
            connection.send((pickle.dumps(result), ""))
        except BaseException:  # pytest's own failures are not Exceptions.
            connection.send((b"", traceback.format_exc()))


def _follow_environment(before: dict[str, str], now: dict[str, str]) -> None:
    """Applies what the test has changed, and keeps the variables that imports have set in this process."""
    for name in before.keys() - now.keys():
        os.environ.pop(name, None)
    os.environ.update(now.items() - before.items())


def _join_process_group(rank: int, gpus: bool) -> None:
    import torch

    if gpus:
        torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl" if gpus else "gloo")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rewrite_asserts() -> None:
    """Makes a failed `assert` in a module under tests/ show its values, as it does in pytest's own process."""
    # These are private to pytest. If they move, a failed `assert` only says less.
    bare_pytest = mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="")
    with suppress(ImportError, AttributeError), bare_pytest:
        from _pytest.assertion import install_importhook
        from _pytest.config import get_config

        config = get_config()
        config.parse(["--noconftest", "--assert=plain", "-o", "python_files=test_*.py *checks.py"])
        install_importhook(config)


def main(descriptor: str, prepare: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.set_inheritable(int(descriptor), False)
    connection = Connection(int(descriptor))
    try:
        if prepare:
            pkgutil.resolve_name(prepare)()
        _rewrite_asserts()
    except Exception:
        refuse(connection, f"The server could not be prepared.\n{traceback.format_exc()}")
    else:
        serve(connection)
    os._exit(0)  # Unloading torch and Megatron would take seconds.


if __name__ == "__main__":
    # Under its real name, so that the test's process can unpickle a Reply.
    pkgutil.resolve_name("tests.support.rank_server:main")(*sys.argv[1:])
