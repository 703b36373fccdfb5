"""Calls a reward function as TRL's GRPOTrainer does: on a batch, with a list for each argument."""

import inspect
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, SupportsIndex

from lora_bridge.errors import UserError
from lora_bridge.rewards.answer import Answer, BatchEntry

BATCH_NAMES = ("prompts", "completions", "completion_ids")
_SUPPLIED = (*BATCH_NAMES, "trainer_state", "log_extra", "log_metric")
# TRL's own accuracy rewards read this column. A row that has none gives its label.
LABEL_COLUMN = "solution"


def required_columns(parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    """Returns the columns that a function with these parameters cannot do without."""
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    required = [name for name, found in parameters.items() if found.kind in kinds and found.default is found.empty]
    return [name for name in required if name not in _SUPPLIED]


class BatchCall:
    """The arguments for a batch of answers, and what the function logs through them."""

    def __init__(self, answers: Sequence[Answer], parameters: Mapping[str, inspect.Parameter]) -> None:
        self._info: list[dict[str, Any]] = [{} for _ in answers]
        entries = [answer.batch_entry or _entry_from_text(answer) for answer in answers]
        rows = [entry["columns"] for entry in entries]
        if LABEL_COLUMN in parameters:
            rows = [{LABEL_COLUMN: answer.label} | row for answer, row in zip(answers, rows, strict=True)]
        names = dict.fromkeys([*required_columns(parameters), *(name for row in rows for name in row)])
        arguments = {name: [row.get(name) for row in rows] for name in names if name not in ("prompt", "completion")}
        arguments |= {
            "prompts": [_either_form(entry["prompt"], "user") for entry in entries],
            "completions": [_either_form(entry["completion"], "assistant") for entry in entries],
            "completion_ids": [entry["token_ids"] for entry in entries],
        }
        others = {
            "trainer_state": SimpleNamespace(global_step=entries[0]["step"], max_steps=entries[0]["num_steps"]),
            "log_extra": self._log_extra,
            "log_metric": self._log_metric,
        }
        takes_all = any(found.kind is found.VAR_KEYWORD for found in parameters.values())
        self.arguments = {name: x for name, x in (arguments | others).items() if takes_all or name in parameters}

    def results(self, returned: Any) -> list[tuple[Any, dict[str, Any]]]:
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(self._info):
            raise UserError(f"it returned {returned!r:.80} for {len(self._info)} completions, not a value for each")
        return list(zip(values, self._info, strict=True))

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        for info, value in zip(self._info, values, strict=True):
            info[str(column)] = value

    def _log_metric(self, name: str, value: float) -> None:
        self._log_extra(name, [float(value)] * len(self._info))


def _entry_from_text(answer: Answer) -> BatchEntry:
    """Describes an answer that did not come from a run, and so has no tokens."""
    return BatchEntry(
        prompt=answer.prompt,
        completion=answer.completion,
        token_ids=[],
        columns=dict(answer.fields),
        step=0,
        num_steps=0,
    )


def _either_form(value: Any, role: str) -> Any:
    return _Text(value, {"role": role, "content": value}) if isinstance(value, str) else value


class _Text(str):
    """Text that also reads as a conversation of one message: `text[0]["content"]` is the whole text.

    TRL passes text for a column of text, and most published rewards expect the user to have turned that column into
    messages. We apply the chat template to both, so nobody does that here, and both kinds of function must work.
    """

    _message: dict[str, str]

    def __new__(cls, text: str, message: dict[str, str] | None = None) -> "_Text":
        self = super().__new__(cls, text)
        self._message = message or {}
        return self

    def __getitem__(self, key: SupportsIndex | slice | str) -> str:
        if isinstance(key, str):
            return self._message[key]
        if isinstance(key, int) and key in (0, -1):
            return _Text(str(self)[key] if self else "", self._message)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self._message.get(key, default)
