"""Imports a reward function, and calls it with the arguments that its signature asks for."""

import asyncio
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from lora_bridge.errors import UserError, did_you_mean
from lora_bridge.rewards.answer import Answer

_OUR_NAMES = ("prompt", "response", "completion", "label", "fields")
_VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")


class RewardFunction:
    """Wraps a function that takes our parameter names or verl's, so that it maps an `Answer` to a float.

    The function may be `async`, and may return a number or a dict with a "score".
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._loop: asyncio.AbstractEventLoop | None = None
        self._names: set[str] = set()
        self.needs_label = False
        for name, parameter in inspect.signature(function).parameters.items():
            is_required = parameter.default is parameter.empty
            if parameter.kind is parameter.VAR_KEYWORD:
                is_verl = self._names & set(_VERL_NAMES) or getattr(function, "__name__", "") == "compute_score"
                self._names.update(_VERL_NAMES if is_verl else _OUR_NAMES)
            elif name in (*_OUR_NAMES, *_VERL_NAMES) and parameter.kind is not parameter.POSITIONAL_ONLY:
                self._names.add(name)
                self.needs_label |= is_required and name in ("label", "ground_truth")
            elif is_required and parameter.kind is not parameter.VAR_POSITIONAL:
                raise UserError(
                    f"nothing can be passed for the parameter {name!r}. A reward grades one answer, and takes by "
                    f"keyword any of {', '.join(_OUR_NAMES)}, or verl's {', '.join(_VERL_NAMES)}."
                )
        if not self._names:
            raise UserError(f"the function takes nothing to grade. Give it any of {', '.join(_OUR_NAMES)}.")

    def __call__(self, answer: Answer) -> float:
        result = self._function(**{name: _argument(name, answer) for name in self._names})
        if inspect.isawaitable(result):
            # One loop for all answers, since a client that the function keeps is bound to it.
            self._loop = self._loop or asyncio.new_event_loop()
            result = self._loop.run_until_complete(result)
        number: Any = result.get("score") if isinstance(result, Mapping) else result
        if not hasattr(number, "__float__"):
            raise TypeError(f"the reward returned {result!r:.80}, not a number or a dict with a 'score'")
        return float(number)


def import_function(spec: str) -> Callable[..., Any]:
    """Imports the function that `file.py:name` or `module:name` refers to."""
    source, _, name = spec.rpartition(":")
    module = _import_file(Path(source).expanduser()) if source.endswith(".py") else importlib.import_module(source)
    function = getattr(module, name, None)
    if not callable(function):
        functions = [other for other, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(f"{source} has no function {name!r}.{did_you_mean(name, functions)}")
    return function


def _import_file(path: Path) -> ModuleType:
    if not os.path.isfile(path):
        raise UserError(f"there is no file {path.absolute()}.")
    sys.path.insert(0, str(path.absolute().parent))  # As for a script: it may import the files beside it.
    os.environ["LORA_BRIDGE_REWARD_FILE"] = str(path.absolute())
    return importlib.import_module("lora_bridge.rewards.user_file")


def _argument(name: str, answer: Answer) -> Any:
    """Returns the value to pass for the parameter `name`, translating verl's names to the answer's attributes."""
    match name:
        case "solution_str":
            return answer.response
        case "data_source":
            return answer.fields.get("data_source") or ""
        case "extra_info":
            return answer.fields.get("extra_info") or {}
        case "ground_truth":
            # verl passes this on as it is stored, and it may be a list or a dict.
            stored = answer.fields.get("reward_model")
            return stored.get("ground_truth", answer.label) if isinstance(stored, Mapping) else answer.label
    return getattr(answer, name)
