"""The tools of `grpo.tools`: a module's public functions, and calls to them in workers."""

import inspect
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError, validate_call

from lora_bridge.errors import UserError
from lora_bridge.rollouts.tool_calls import ToolCall
from lora_bridge.rollouts.tool_schemas import schema_of
from lora_bridge.workers.pool import WorkerPool
from lora_bridge.workers.process import WorkerError
from lora_bridge.workers.user_code import import_source, is_async


class ToolResult(NamedTuple):
    """The text that the model gets back from a call. A failure is such a text too, so that it can try again."""

    text: str
    has_failed: bool = False


class Toolbox:
    """Calls the functions of `file.py` or `module` in workers. `schemas` describes them as chat templates expect."""

    def __init__(self, source: str, timeout_seconds: float, concurrency: int) -> None:
        self._timeout_seconds = timeout_seconds
        try:
            self._pool = WorkerPool(ToolHandler, source, concurrency)
        except WorkerError as error:
            raise UserError(f"grpo.tools={source} cannot be loaded: {error}") from None
        self.schemas: list[dict[str, Any]] = self._pool.description

    async def call(self, call: ToolCall) -> ToolResult:
        if call.error:
            return _failure(call.error)
        try:
            return ToolResult(*await self._pool.call(vars(call), self._timeout_seconds))
        except WorkerError as error:
            return _failure(f"{call.name}: {error}")

    def close(self) -> None:
        self._pool.close()


class ToolHandler:
    """Serves the tools in a worker. Arguments are checked against a function's annotations, and converted to them."""

    def __init__(self, source: str) -> None:
        module = import_source(source)
        own = [name for name, found in vars(module).items() if getattr(found, "__module__", None) == module.__name__]
        names = getattr(module, "__all__", [name for name in own if not name.startswith("_")])
        found = {name: inspect.unwrap(getattr(module, name)) for name in names}
        functions = {name: getattr(module, name) for name in names if inspect.isfunction(found[name])}
        if not functions:
            raise UserError("it defines no public function. Write one, or list the imported ones in __all__.")
        self.description = [schema_of(name, found[name]) for name in functions]
        self.is_concurrent = all(map(is_async, functions.values()))
        self._parameters = {tool["function"]["name"]: tool["function"]["parameters"] for tool in self.description}
        self._functions = functions
        self._checks = {name: _argument_check(found[name]) for name in functions}

    def __call__(self, request: dict[str, Any]) -> ToolResult | Awaitable[ToolResult]:
        result = self._start(ToolCall(**request))
        return _awaited(result) if self.is_concurrent or inspect.isawaitable(result) else _as_result(result)

    def _start(self, call: ToolCall) -> Any:
        if call.name not in self._functions:
            return _failure(f"there is no tool {call.name!r}. The tools are: {', '.join(self._functions)}")
        arguments = self._from_text(call) if call.is_text else call.arguments
        try:
            checked = self._checks[call.name](**arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            return _failure(f"wrong arguments for {call.name}. {'; '.join(faults)}")
        try:
            return self._functions[call.name](**checked)
        except Exception as error:
            return _raised(error)

    def _from_text(self, call: ToolCall) -> dict[str, Any]:
        """Reads as JSON the arguments that are not meant to be strings."""
        arguments = dict(call.arguments)
        for name, schema in self._parameters[call.name]["properties"].items():
            if name in arguments and all(each.get("type") != "string" for each in schema.get("anyOf", [schema])):
                with suppress(ValueError, RecursionError):
                    arguments[name] = json.loads(arguments[name])
        return arguments


def _argument_check(function: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
    """Returns a function that takes the arguments of `function`, and returns them converted to its annotations."""

    def converted(**arguments: Any) -> dict[str, Any]:
        return arguments

    converted.__signature__ = inspect.signature(function, eval_str=True)  # type: ignore[attr-defined]
    converted.__annotations__ = inspect.get_annotations(function, eval_str=True)
    return validate_call(config={"coerce_numbers_to_str": True})(converted)


async def _awaited(result: Any) -> ToolResult:
    try:
        return _as_result(await result if inspect.isawaitable(result) else result)
    except Exception as error:
        return _raised(error)


def _as_result(value: Any) -> ToolResult:
    if isinstance(value, ToolResult):
        return value
    is_json = value is None or isinstance(value, dict | list | tuple | bool)
    return ToolResult(json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value))


def _raised(error: Exception) -> ToolResult:
    # With no file name or line, which would make the model's context depend on where the file is.
    return _failure(f"{type(error).__name__}: {error!s:.1000}")


def _failure(reason: str) -> ToolResult:
    return ToolResult(f"Error: {reason}", has_failed=True)
