"""The worker's side: loads a handler, and answers the trainer's calls until it closes the socket.

Each message is a line of JSON. A call has an `id`, a `request` and the `seconds` that it may take. Its reply has the
same `id`, and a `result` or an `error`.
"""

import asyncio
import inspect
import json
import os
import resource
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pkgutil import resolve_name
from typing import Any, NoReturn, Protocol

from lora_bridge.errors import UserError
from lora_bridge.workers import watchdog

_SPARE_THREADS = 32
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_NOT_THE_USERS = (
    _PACKAGE + os.sep,
    "<frozen",
    *(f"{os.path.dirname(os.__file__)}/{n}" for n in ("importlib", "asyncio")),
)


class Handler(Protocol):
    """Wraps the user's code in a worker. It is made from the recipe's name for that code."""

    # What the trainer needs to know of the code.
    description: Any
    # Whether its calls return awaitables that may run side by side. Otherwise they run one at a time on the main
    # thread, with no event loop running, as in a plain script.
    is_concurrent: bool

    def __call__(self, request: Any) -> Any: ...


def encode(message: Mapping[str, Any]) -> bytes:
    """Returns a message as a line of JSON. What JSON cannot hold becomes a list or text."""
    return json.dumps(message, default=_as_json).encode() + b"\n"


def timed_out(seconds: float) -> str:
    return f"gave no result within {seconds:g} s, and was stopped"


def serve(descriptor: int) -> None:
    """Runs a worker process."""
    del sys.argv[1:]
    server = _Server(descriptor)
    with suppress(OSError):
        server.run()
    watchdog.kill_with_children(os.getpid())


class _Server:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._pid = os.getpid()
        self._input = open(descriptor, "rb", closefd=False)  # noqa: SIM115 (open until the process ends)
        self._output = open(descriptor, "wb", closefd=False)  # noqa: SIM115
        # A fork that kept the socket would hide this process's death from the trainer.
        nothing = os.open(os.devnull, os.O_RDWR)
        os.register_at_fork(after_in_child=lambda: os.dup2(nothing, descriptor, inheritable=False))

    def run(self) -> None:
        handler = None
        call = json.loads(self._input.readline())
        with self._replying(call) as reply:
            handler = resolve_name(call["request"]["handler"])(call["request"]["spec"])
            reply["result"] = {"description": handler.description, "is_concurrent": handler.is_concurrent}
        if handler is not None and handler.is_concurrent:
            asyncio.run(self._serve_concurrently(handler, call["request"]["concurrency"]))
        elif handler is not None:
            self._serve_in_turn(handler)

    def _serve_in_turn(self, handler: Handler) -> None:
        loop = asyncio.new_event_loop()  # One for all calls, since a client that the user's code keeps is bound to it.
        for call in map(json.loads, self._input):
            with self._replying(call) as reply:
                result = handler(call["request"])
                reply["result"] = loop.run_until_complete(result) if inspect.isawaitable(result) else result

    async def _serve_concurrently(self, handler: Handler, concurrency: int) -> None:
        # Every call may be in `asyncio.to_thread` while we read the next. asyncio's own pool has 32 threads at most.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(concurrency + _SPARE_THREADS))

        async def answer(call: dict[str, Any]) -> None:
            with self._replying(call) as reply:
                try:
                    async with asyncio.timeout(call["seconds"]) as limit:
                        reply["result"] = await handler(call["request"])
                except TimeoutError:
                    if not limit.expired():
                        raise
                    reply |= {"error": timed_out(call["seconds"]), "timed_out": True}

        async with asyncio.TaskGroup() as tasks:
            while line := await asyncio.to_thread(self._input.readline):
                tasks.create_task(answer(json.loads(line)))
            watchdog.kill_with_children(self._pid)  # The trainer has gone, so no call is worth waiting for.

    @contextmanager
    def _replying(self, call: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Sends the reply that the block fills in, or the error that it raises, with what the call has cost."""
        reply = {"id": call["id"]}
        start = _cpu_seconds()
        failure = None
        try:
            yield reply
        except BaseException as error:  # Code that runs a model's programs meets SystemExit too.
            failure = error
            reply["error"] = _describe(error)
        if os.getpid() != self._pid:
            _exit_fork(failure)
        cuda = sys.modules.get("torch.cuda")
        reply |= {"cpu_seconds": _cpu_seconds() - start, "uses_gpu": bool(cuda and cuda.is_initialized())}
        try:
            line = encode(reply)
        except (TypeError, ValueError, RecursionError) as error:
            line = encode(reply | {"result": None, "error": f"its result cannot be sent as JSON: {error}"})
        self._output.write(line)
        self._output.flush()


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _exit_fork(failure: BaseException | None) -> NoReturn:
    """Ends a process that the user's code forked, once it returns or raises, with Python's usual exit status."""
    if isinstance(failure, SystemExit):
        os._exit(failure.code if isinstance(failure.code, int) else int(failure.code is not None))
    os._exit(int(failure is not None))


def _describe(error: BaseException) -> str:
    """Returns an exception as one line, with the place in the user's code that raised it."""
    if isinstance(error, UserError):
        return str(error)
    frames = [f for f in traceback.extract_tb(error.__traceback__)[1:] if not f.filename.startswith(_NOT_THE_USERS)]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error!s:.500}{where}"
