"""Combines reward functions into a weighted sum. A function's failure is recorded in the score, and not raised."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from lora_bridge.errors import UserError, did_you_mean
from lora_bridge.rewards import checkers
from lora_bridge.rewards.answer import Answer
from lora_bridge.rewards.functions import Grade, Needs, RewardFunction, RewardHandler
from lora_bridge.workers.background import in_background
from lora_bridge.workers.pool import WorkerPool
from lora_bridge.workers.process import WorkerError
from lora_bridge.workers.user_code import names_member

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
    """Holds one answer's reward: the weighted `total`, and the unweighted value of each part that applied to it.

    If there is an `error`, `total` is 0 and must not be trained on. `info` has the further keys of the dicts that the
    parts returned, as `PART/KEY`.
    """

    total: float
    parts: Mapping[str, float]
    error: str | None = None
    info: Mapping[str, Any] = field(default_factory=dict)


# What one part gives one answer. Text is an error.
Outcome = Grade | str


def combine(outcomes: Mapping[str, Outcome], weights: Mapping[str, float]) -> Score:
    """Returns the weighted sum of the parts that apply to an answer, or their errors."""
    parts = {}
    info: dict[str, Any] = {}
    errors = []
    for name, outcome in outcomes.items():
        if isinstance(outcome, str):
            errors.append(f"{name}: {outcome}")
            continue
        info |= {f"{name}/{key}": value for key, value in outcome["info"].items()}
        if (value := outcome["score"]) is not None and not math.isfinite(value):
            errors.append(f"{name}: returned {value}")
        elif value is not None:
            parts[name] = value
    total = sum(weights[name] * value for name, value in parts.items())
    if not math.isfinite(total):
        errors.append(f"the weighted sum is {total}")
    if not (parts or errors):
        errors.append("every part returned None, so none applies")
    return Score(0.0, parts, "; ".join(errors), info) if errors else Score(total, parts, None, info)


class _Part:
    """One function of a reward. The quick built-in ones run in this process, and the others in workers."""

    def __init__(self, name: str, timeout_seconds: float, concurrency: int) -> None:
        self._timeout_seconds = timeout_seconds
        self.runner: RewardFunction | WorkerPool
        if name in _IN_PROCESS:
            self.runner = RewardFunction(_IN_PROCESS[name])
        else:
            self.runner = WorkerPool(RewardHandler, _IN_WORKER.get(name, name), concurrency)
        self.needs: Needs = self.runner.description

    async def outcomes(self, answers: Sequence[Awaitable[Answer]]) -> list[Outcome]:
        """Grades each answer as soon as it is there or, for a function of batches, when all are."""
        batches = [answers] if self.needs["batches"] else [[answer] for answer in answers]
        return [outcome for batch in await asyncio.gather(*map(self._call, batches)) for outcome in batch]

    async def _call(self, batch: Sequence[Awaitable[Answer]]) -> Sequence[Outcome]:
        answers = [await answer for answer in batch]
        if self.needs["label"] and answers[0].label is None:
            return ["the row has no label"]
        try:
            if isinstance(self.runner, RewardFunction):
                return cast(list[Grade], self.runner.grade(answers))
            return await self.runner.call(list(map(vars, answers)), self._timeout_seconds * len(answers))
        except (ValueError, WorkerError) as error:
            return [str(error)] * len(answers)


class Reward:
    """Scores answers with a weighted sum of reward functions. `load_reward` makes one."""

    def __init__(self, weights: Mapping[str, float], timeout_seconds: float, concurrency: int = 64) -> None:
        self.weights = dict(weights)
        self._parts: dict[str, _Part] = {}
        for name in weights:
            try:
                self._parts[name] = _Part(name, timeout_seconds, concurrency)
            except WorkerError as error:
                self.close()
                raise UserError(f"The reward {name!r} cannot be loaded: {error}") from None

    @property
    def needs(self) -> dict[str, Needs]:
        """What each part must be given."""
        return {name: part.needs for name, part in self._parts.items()}

    @property
    def needs_label(self) -> bool:
        """Tells whether any part requires the row's label."""
        return any(needs["label"] for needs in self.needs.values())

    def score(self, answers: Sequence[Answer]) -> list[Score]:
        """Returns the score of each answer, in order. A function of batches gets them all at once."""

        async def scores() -> list[Score]:
            ready = [asyncio.ensure_future(asyncio.sleep(0, answer)) for answer in answers]
            return [combine(outcomes, self.weights) for outcomes in await self.outcomes(ready)]

        return in_background(scores()).result() if answers else []

    async def outcomes(self, answers: Sequence[asyncio.Future[Answer]]) -> list[dict[str, Outcome]]:
        """Returns what each part gives each of a group's answers, which may still be on their way."""
        results = await asyncio.gather(*(part.outcomes(answers) for part in self._parts.values()))
        by_part = dict(zip(self._parts, results, strict=True))
        return [{name: outcomes[index] for name, outcomes in by_part.items()} for index in range(len(answers))]

    def close(self) -> None:
        """Ends the worker processes, and whatever they have started."""
        for part in self._parts.values():
            if isinstance(part.runner, WorkerPool):
                part.runner.close()


def load_reward(spec: str | Mapping[str, float], *, timeout_seconds: float, concurrency: int = 64) -> Reward:
    """Loads a reward from a built-in name, `file.py:name` or `module:name`, or a mapping of such names to weights.

    `timeout_seconds` is how long one function may take for one answer. It runs at most `concurrency` calls at a time.
    """
    if concurrency < 1:
        raise UserError(f"A reward's concurrency must be at least 1, not {concurrency}.")
    return Reward(checked_weights(spec, timeout_seconds), timeout_seconds, concurrency)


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
    if name not in built_in and not names_member(name):
        raise UserError(
            f"Unknown reward {name!r}.{did_you_mean(name.lower(), built_in)} The built-in ones are "
            f"{', '.join(built_in)}. Name your own as file.py:function or module:function."
        )
