"""What every reader yields, and the limits on it."""

import re
from typing import Any, NamedTuple

from lora_bridge.errors import UserError

MAX_ROW_CHARS = 16_000_000
MAX_DEPTH = 64

_SEPARATORS = re.compile(r"[\s_-]+")
_INVISIBLE = re.compile("[\ufeff\u200b]")


class Row(NamedTuple):
    where: str  # such as "train.jsonl, line 7"
    values: dict[str, Any]


class RowError(UserError):
    """A fault in one row. The loop over the rows adds which."""

    def at(self, where: str) -> UserError:
        return UserError(f"{where}: {self}")


def too_large() -> RowError:
    return RowError(f"the row is over the limit of {MAX_ROW_CHARS:,} characters. Split it, or close its quotes.")


def too_deep() -> RowError:
    return RowError(f"the row is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def check_limits(value: Any) -> None:
    """Refuse a row that is too large or too deeply nested."""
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
    """A column, key or role without its letter case and spacing: ' Ground Truth' is 'ground_truth'."""
    return _SEPARATORS.sub("_", _INVISIBLE.sub("", name).strip().casefold())
