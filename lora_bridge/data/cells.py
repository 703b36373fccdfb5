"""Reads a row's cells as text or as structures, and remembers which cells were read."""

import json
from decimal import Decimal
from typing import Any

from lora_bridge.data.columns import with_plain_names
from lora_bridge.data.json_rows import parse_json_cell
from lora_bridge.data.python_text import parse_python_text
from lora_bridge.data.rows import RowError, check_limits, plain_name

TEXT_PARTS = ("text", "input_text", "output_text")


class Cells(dict[str, Any]):
    """A row's values, which count as used once they are read with `[]`. `get` and `items` only look.

    The keys are plain names. `own_names` has them as the file spells them, in the same order.
    """

    def __init__(self, row: dict[str, Any]) -> None:
        super().__init__(with_plain_names(row))
        self.own_names = tuple(row)
        self._used: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self._used.add(name)
        return super().__getitem__(name)

    def unused(self) -> list[str]:
        """Returns the columns that hold something and were not read."""
        return [name for name, value in self.items() if name not in self._used and is_filled(value)]


def is_filled(value: Any) -> bool:
    """Tells whether a value holds something: it is not null, NaN, blank or an empty container."""
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    if isinstance(value, list | dict):
        return bool(value)
    return value is not None and value == value


def as_text(value: Any, field: str) -> str:
    """Converts a string, a number or a list of text parts to a string. `field` names the value in errors."""
    if isinstance(value, str):
        if not value.isascii():
            check_unicode(value, f"field {field!r}")
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | Decimal) and value == value:  # NaN is how pandas writes a missing value.
        return str(value)
    if isinstance(value, list):
        return "".join(_part_text(part, f"{field}[{index}]", len(value)) for index, part in enumerate(value))
    found = "missing" if value is None or isinstance(value, float) else f"a {type(value).__name__}"
    raise RowError(f"field {field!r} is {found}. Give it text.")


def as_text_or_json(value: Any, field: str) -> str:
    """Converts like `as_text`, but writes an object, or a list that is not one of content parts, as JSON."""
    if isinstance(value, dict) or (isinstance(value, list) and not holds_parts(value)):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, field)


def holds_parts(values: list[Any]) -> bool:
    """Tells a message's content parts, or one text in a list, from a list of data such as search results."""
    if len(values) == 1 and isinstance(values[0], str):
        return True
    return bool(values) and all(isinstance(value, dict) and _is_part(with_plain_names(value)) for value in values)


def _is_part(part: dict[str, Any]) -> bool:
    kind = plain_name(str(part.get("type")))
    return kind in TEXT_PARTS or part.keys() == {"text"} or any(media in kind for media in ("image", "audio", "video"))


def check_unicode(text: str, subject: str) -> None:
    """Raises if `text` holds bytes that were not valid UTF-8, which the file reader lets through as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 15) : error.end + 15]
        raise RowError(f"{subject} is not valid UTF-8, near {near!r}. Save the file as UTF-8.") from None


def _part_text(part: Any, field: str, num_parts: int) -> str:
    if not isinstance(part, dict):
        if num_parts > 1:  # Alternative answers, or pieces of one?
            raise RowError(f"field {field!r} is one of several values. Give one text, or {{type, text}} parts.")
        return as_text(part, field)
    part = with_plain_names(part)
    kind = plain_name(str(part.get("type", "text")))
    if kind not in TEXT_PARTS:
        raise RowError(f"field {field!r} is a part of type {kind!r}. Only text can be trained on.")
    return as_text(part.get("text"), f"{field}.text")


def as_flag(value: Any) -> bool | None:
    """Returns the truth of 0, 1, true or false, which a CSV file holds as text. Anything else gives None."""
    return {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}.get(
        str(float(value) if isinstance(value, float) else value).strip().lower()
    )


def as_structure(value: Any, field: str) -> Any:
    """Returns `value` as a list or dict, parsing it first if it was saved as JSON or as Python prints it."""
    if not isinstance(value, str):
        return value if value == value else None
    try:
        parsed = parse_json_cell(value, field) if value.strip() else None
    except RowError:
        if (parsed := parse_python_text(value)) is None:
            raise
    check_limits(parsed)
    return parsed


def as_objects(value: Any, field: str) -> list[dict[str, Any]]:
    """Returns `value` as a list of dicts. It may also be a single dict, or text that `as_structure` parses."""
    value = as_structure(value, field)
    objects = [value] if isinstance(value, dict) else value
    if not isinstance(objects, list) or not all(isinstance(item, dict) for item in objects):
        raise RowError(f"field {field!r} must be a list of objects, [{{...}}, ...].")
    return objects
