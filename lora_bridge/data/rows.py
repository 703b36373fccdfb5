"""Defines the raw row that every reader yields, its errors and warnings, and the limits on its size."""

import re
from functools import cache
from typing import Any, NamedTuple

from lora_bridge.console import log
from lora_bridge.errors import UserError

MAX_ROW_CHARS = 16_000_000
MAX_DEPTH = 64

_SEPARATORS = re.compile(r"[\s_-]+")
_INVISIBLE = re.compile("[\ufeff\u200b]")


class Row(NamedTuple):
    where: str  # such as "train.jsonl, line 7"
    values: dict[str, Any]


class RowError(UserError):
    """Reports a fault in one row, from code that does not know which row it is working on."""

    def at(self, where: str) -> UserError:
        """Returns the error with the row's location, such as "train.jsonl, line 7", in front."""
        return UserError(f"{where}: {self}")


@cache
def warn_once(text: str) -> None:
    """Prints a warning unless it has been printed already, since a source is read more than once at start-up."""
    log(f"warning: {text}")


def too_large() -> RowError:
    return RowError(f"the row is over the limit of {MAX_ROW_CHARS:,} characters. Split it, or close its quotes.")


def too_deep() -> RowError:
    return RowError(f"the row is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def check_limits(value: Any) -> None:
    """Raises if a row is too large or too deeply nested."""
    size = 0
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict):
                below += item.values()
            elif isinstance(item, list):
                below += item
        if size + len(below) > MAX_ROW_CHARS:
            raise too_large()
        if not below:
            return
        level = below
    raise too_deep()


def plain_name(name: str) -> str:
    """Normalises the letter case and spacing of a column, key or role: ' Ground Truth' becomes 'ground_truth'."""
    return _SEPARATORS.sub("_", _INVISIBLE.sub("", name).strip().casefold())
