"""The class of `grpo.environment`, with one instance for each episode, in a worker.

Every call carries the episode's turns so far. If the worker had to be killed for another episode's fault, the next
one makes the instance again and replays those turns.
"""

import asyncio
import inspect
import itertools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from lora_bridge.errors import UserError
from lora_bridge.rewards.functions import Grade, as_grade
from lora_bridge.workers.pool import WorkerPool
from lora_bridge.workers.process import WorkerError
from lora_bridge.workers.user_code import import_callable, is_async

_METHODS = ("step", "reward")


class Environment:
    """Runs the class that `file.py:Class` or `module:Class` refers to."""

    def __init__(self, spec: str, timeout_seconds: float, concurrency: int) -> None:
        self._timeout_seconds = timeout_seconds
        self._keys = itertools.count()
        try:
            self._pool = WorkerPool(EnvironmentHandler, spec, concurrency)
        except WorkerError as error:
            raise UserError(f"grpo.environment={spec} cannot be loaded: {error}") from None

    def new_instance(self, fields: Mapping[str, Any]) -> "Instance":
        return Instance(self, next(self._keys), fields)

    async def call(self, request: dict[str, Any]) -> Any:
        return await self._pool.call(request, self._timeout_seconds)

    async def end_rollout(self) -> None:
        await self._pool.end_stuck_threads()

    def close(self) -> None:
        self._pool.close()


class Instance:
    """The trainer's handle on one episode's instance. Its methods raise WorkerError if the user's code fails."""

    def __init__(self, environment: Environment, key: int, fields: Mapping[str, Any]) -> None:
        self._environment = environment
        self._turns: list[tuple[str, str | None]] = []
        self._request = {"key": key, "fields": fields, "turns": self._turns}

    async def step(self, response: str) -> str | None:
        message = await self._environment.call(self._request | {"response": response})
        self._turns.append((response, message))
        return message

    async def reward(self) -> Grade:
        """Returns the episode's reward, and drops the instance."""
        return await self._environment.call(self._request)


@dataclass
class _Episode:
    """One instance in the worker. Its plain methods all run on one thread, to which a connection may be bound."""

    instance: Any = None
    num_turns: int = 0
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))

    async def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if is_async(function) and not inspect.isclass(function):
            return await function(*arguments)
        return await asyncio.wrap_future(self.thread.submit(_call, function, *arguments))

    async def step(self, response: str) -> str | None:
        message = await self.run(self.instance.step, response)
        self.num_turns += 1
        if message is not None and not isinstance(message, str):
            raise UserError(f"step returned {message!r:.80}. It must return the next message as text, or None to end.")
        return message


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except StopIteration as error:  # An asyncio future cannot hold this one, and would never finish.
        raise RuntimeError("StopIteration").with_traceback(error.__traceback__) from None


class EnvironmentHandler:
    """Serves the instances in a worker, side by side."""

    description = None
    is_concurrent = True

    def __init__(self, spec: str) -> None:
        self._class = import_callable(spec, "class")
        if missing := [name for name in _METHODS if not callable(getattr(self._class, name, None))]:
            raise UserError(f"it has no method {missing[0]}. It needs __init__(fields), step(response) and reward().")
        try:
            inspect.signature(self._class).bind({})
        except TypeError:
            raise UserError("its __init__ must take one argument, the row's columns.") from None
        self._episodes: dict[int, _Episode] = {}

    async def __call__(self, request: dict[str, Any]) -> Any:
        episode = self._episodes.pop(request["key"], None)  # A call that fails leaves no instance behind.
        if episode is None or episode.num_turns != len(request["turns"]):
            episode = await self._replayed(request)
        if "response" not in request:
            return as_grade(await episode.run(episode.instance.reward))
        message = await episode.step(request["response"])
        self._episodes[request["key"]] = episode
        return message

    async def _replayed(self, request: dict[str, Any]) -> _Episode:
        episode = _Episode()
        if is_async(self._class.step):  # type: ignore[attr-defined]
            episode.instance = self._class(request["fields"])  # It may make a client that needs the running loop.
        else:
            episode.instance = await episode.run(self._class, request["fields"])
        for response, message in request["turns"]:
            if await episode.step(response) != message:
                raise UserError("another episode ended its process, and a new instance answered differently.")
        return episode
