"""Calls a reward function with the arguments that its signature asks for, and reads what it returns."""

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, TypedDict

from lora_bridge.errors import UserError
from lora_bridge.rewards.answer import Answer
from lora_bridge.rewards.trl_batches import BATCH_NAMES, BatchCall, required_columns
from lora_bridge.workers.child import encode
from lora_bridge.workers.user_code import import_callable, is_async

_OUR_NAMES = ("prompt", "response", "completion", "label", "fields")
_VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")


class Grade(TypedDict):
    """One function's result for one answer. `score` is None where it does not apply. `info` is the rest of a dict."""

    score: float | None
    info: dict[str, Any]


class Needs(TypedDict):
    """What a reward function must be given."""

    label: bool
    batches: bool
    columns: list[str]


class _Call(Protocol):
    """One call of a reward function: its arguments, and how to read its result."""

    arguments: dict[str, Any]

    def results(self, returned: Any) -> list[tuple[Any, dict[str, Any]]]:
        """Returns each answer's value, and what else the function has logged for it."""


class RewardFunction:
    """Wraps a function that takes our parameter names, verl's or TRL's. TRL's take a batch, and the others one answer.

    The function may be `async`. Its value for an answer is a number, or a dict with a "score".
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._parameters = inspect.signature(function).parameters
        self.is_concurrent = is_async(function)
        self._names: set[str] = set()
        if _takes_batches(self._parameters):
            self.description = Needs(label=False, batches=True, columns=required_columns(self._parameters))
        else:
            self.description = Needs(label=self._find_names(), batches=False, columns=[])

    def grade(self, answers: Sequence[Answer]) -> list[Grade] | Awaitable[list[Grade]]:
        """Makes one call of the function. Unless it takes batches, there must be one answer."""
        call: _Call = (
            BatchCall(answers, self._parameters) if self.description["batches"] else _One(answers, self._names)
        )
        returned = self._function(**call.arguments)

        async def later() -> list[Grade]:
            return self._grades(call, await returned)

        return later() if inspect.isawaitable(returned) else self._grades(call, returned)

    def _grades(self, call: _Call, returned: Any) -> list[Grade]:
        may_skip = self.description["batches"]
        return [as_grade(value, info, may_skip=may_skip) for value, info in call.results(returned)]

    def _find_names(self) -> bool:
        """Works out what to pass to a function of one answer, and returns whether it needs a label."""
        needs_label = False
        for name, parameter in self._parameters.items():
            is_required = parameter.default is parameter.empty
            if parameter.kind is parameter.VAR_KEYWORD:
                is_verl = self._names & set(_VERL_NAMES) or getattr(self._function, "__name__", "") == "compute_score"
                self._names.update(_VERL_NAMES if is_verl else _OUR_NAMES)
            elif name in (*_OUR_NAMES, *_VERL_NAMES) and parameter.kind is not parameter.POSITIONAL_ONLY:
                self._names.add(name)
                needs_label |= is_required and name in ("label", "ground_truth")
            elif is_required and parameter.kind is not parameter.VAR_POSITIONAL:
                raise UserError(
                    f"nothing can be passed for the parameter {name!r}. A reward of one answer takes by keyword any "
                    f"of {', '.join(_OUR_NAMES)}, or verl's {', '.join(_VERL_NAMES)}. A reward of a batch takes "
                    f"TRL's {', '.join(BATCH_NAMES)} and the row's columns."
                )
        if not self._names:
            raise UserError(f"the function takes nothing to grade. Give it any of {', '.join(_OUR_NAMES)}.")
        return needs_label


class RewardHandler(RewardFunction):
    """Serves, in a worker, the function that `file.py:name` or `module:name` refers to."""

    def __init__(self, spec: str) -> None:
        super().__init__(import_callable(spec))

    def __call__(self, request: list[dict[str, Any]]) -> list[Grade] | Awaitable[list[Grade]]:
        return self.grade([Answer(**answer) for answer in request])


class _One:
    """A call of a function of one answer."""

    def __init__(self, answers: Sequence[Answer], names: set[str]) -> None:
        (answer,) = answers
        self.arguments = {name: _argument(name, answer) for name in names}

    def results(self, returned: Any) -> list[tuple[Any, dict[str, Any]]]:
        return [(returned, {})]


def as_grade(value: Any, info: Mapping[str, Any] | None = None, *, may_skip: bool = False) -> Grade:
    """Reads a reward's value for one answer. With `may_skip`, None and NaN mean that it does not apply, as in TRL."""
    info = dict(info or {})
    number = value
    if isinstance(value, Mapping):
        number = value.get("score", "")
        info |= {str(key): item for key, item in value.items() if key != "score"}
    info = {key: _as_logged(item) for key, item in info.items()}
    if may_skip and (number is None or number != number):
        return Grade(score=None, info=info)
    if not hasattr(number, "__float__"):
        raise TypeError(f"the reward returned {value!r:.80}, not a number or a dict with a 'score'")
    return Grade(score=float(number), info=info)


def _as_logged(value: Any) -> Any:
    """Returns `value` as JSON holds it, or else its type's name, so that a detail never costs an answer its score."""
    try:
        return json.loads(encode({"value": value}))["value"]
    except (TypeError, ValueError, RecursionError):
        return f"<{type(value).__name__}>"


def _takes_batches(parameters: Mapping[str, inspect.Parameter]) -> bool:
    batch = [parameters[name] for name in BATCH_NAMES if name in parameters]
    grades_one = any(name in parameters for name in (*_OUR_NAMES, *_VERL_NAMES))
    return any(parameter.default is parameter.empty or not grades_one for parameter in batch)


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
