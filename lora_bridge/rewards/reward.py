"""Combines reward functions into a weighted sum. A function's failure is recorded in the score, and not raised."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lora_bridge.errors import UserError, did_you_mean
from lora_bridge.rewards import checkers
from lora_bridge.rewards.answer import Answer
from lora_bridge.rewards.functions import RewardFunction
from lora_bridge.rewards.worker import Worker, WorkerError

_IN_PROCESS: dict[str, Callable[..., Any]] = {
    "gsm8k": checkers.gsm8k,
    "last_number": checkers.last_number,
    "exact_match": checkers.exact_match,
    "format": checkers.has_format,
    "checksum": checkers.checksum,
}
_IN_WORKER = {"math": "lora_bridge.rewards.symbolic:is_equivalent"}
_MAX_TIMEOUT_SECONDS = 86_400


@dataclass(frozen=True)
class Score:
    """Holds one answer's reward: the weighted `total`, and the unweighted value of each part that did not fail.

    If there is an `error`, `total` is 0 and must not be trained on.
    """

    total: float
    parts: Mapping[str, float]
    error: str | None = None


class Reward:
    """Scores answers with a weighted sum of reward functions. `load_reward` makes one. It is not thread-safe."""

    def __init__(self, weights: Mapping[str, float], timeout_seconds: float) -> None:
        self._weights = dict(weights)
        self._functions: dict[str, RewardFunction | Worker] = {}
        for name in weights:
            try:
                self._functions[name] = _load_part(name, timeout_seconds)
            except WorkerError as error:
                self.close()
                raise UserError(f"The reward {name!r} cannot be loaded: {error}") from None

    @property
    def needs_label(self) -> bool:
        """Tells whether any part requires the row's label."""
        return any(function.needs_label for function in self._functions.values())

    def score(self, answers: Sequence[Answer]) -> list[Score]:
        """Returns the score of each answer, in order."""
        return [self._score_one(answer) for answer in answers]

    def close(self) -> None:
        """Ends the worker processes, and whatever they have started."""
        for function in self._functions.values():
            if isinstance(function, Worker):
                function.close()

    def _score_one(self, answer: Answer) -> Score:
        parts = {}
        errors = []
        for name, function in self._functions.items():
            try:
                if function.needs_label and answer.label is None:
                    raise ValueError("the row has no label")
                if not math.isfinite(value := function(answer)):
                    raise ValueError(f"returned {value}")
                parts[name] = value
            except (ValueError, WorkerError) as error:
                errors.append(f"{name}: {error}")
        total = sum(self._weights[name] * value for name, value in parts.items())
        if not math.isfinite(total):
            errors.append(f"the weighted sum is {total}")
        return Score(0.0, parts, "; ".join(errors)) if errors else Score(total, parts)


def load_reward(spec: str | Mapping[str, float], *, timeout_seconds: float) -> Reward:
    """Loads a reward from a built-in name, `file.py:name` or `module:name`, or a mapping of such names to weights.

    `timeout_seconds` is how long one function may take for one answer.
    """
    return Reward(checked_weights(spec, timeout_seconds), timeout_seconds)


def checked_weights(spec: str | Mapping[str, float], timeout_seconds: float) -> Mapping[str, float]:
    """Returns the weight of each part, after checking all that can be checked without importing any of them."""
    weights = {spec: 1.0} if isinstance(spec, str) else spec
    if not 0 < timeout_seconds <= _MAX_TIMEOUT_SECONDS:
        raise UserError(f"A reward's timeout must be above 0 and at most a day, not {timeout_seconds} s.")
    for name, weight in weights.items():
        _check_name(name)
        if not isinstance(weight, int | float) or not math.isfinite(weight):
            raise UserError(f"The weight of the reward {name!r} must be a finite number, not {weight!r}.")
    if not any(weights.values()):
        raise UserError("The reward would always be 0. Give at least one part a weight, as in {math: 1}.")
    return weights


def _check_name(name: str) -> None:
    built_in = [*_IN_WORKER, *_IN_PROCESS]
    source, _, function = name.rpartition(":")
    is_source = source.endswith(".py") or all(part.isidentifier() for part in source.split("."))
    if name not in built_in and not (is_source and function.isidentifier()):
        raise UserError(
            f"Unknown reward {name!r}.{did_you_mean(name.lower(), built_in)} The built-in ones are "
            f"{', '.join(built_in)}. Name your own as file.py:function or module:function."
        )


def _load_part(name: str, timeout_seconds: float) -> RewardFunction | Worker:
    if name in _IN_PROCESS:
        return RewardFunction(_IN_PROCESS[name])
    return Worker(_IN_WORKER.get(name, name), timeout_seconds)
