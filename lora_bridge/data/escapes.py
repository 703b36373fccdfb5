"""Keeps a row's text from being mistaken for the chat template's, such as when it contains `<|im_end|>`.

Before rendering, an invisible mark is inserted into each reserved string in the row. The marks are removed again just
before tokenising.
"""

import re
from collections.abc import Iterable
from typing import Any

# Unicode sets these two aside for a program's own use. They pass through `trim` and `tojson` unchanged.
MARK = "\ufdd0"
_LITERAL = "\ufdd1"
_MARKS = re.compile(f"{MARK}(?!{_LITERAL})|(?<={MARK}){_LITERAL}")


def any_of(strings: Iterable[str]) -> str:
    """Returns a regular expression that matches any of `strings`, preferring the longest."""
    return "|".join(map(re.escape, sorted(set(strings), key=lambda string: (-len(string), string)))) or "(?!)"


class Escaper:
    """Inserts a mark after the first character of each `reserved` string that it finds."""

    def __init__(self, reserved: Iterable[str]) -> None:
        pattern = any_of(string for string in reserved if len(string) > 1)
        self._anywhere = re.compile(f"{pattern}|{MARK}")
        self._first_character = re.compile(f"(?=(?:{pattern})).", re.DOTALL)

    def escape(self, value: Any) -> Any:
        """Returns a copy of a string, list or dict in which every reserved string is broken by a mark."""
        if isinstance(value, str):
            if not self._anywhere.search(value):
                return value
            return self._first_character.sub(rf"\g<0>{MARK}", value.replace(MARK, MARK + _LITERAL))
        if not value:
            return value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value


def unescape(text: str) -> tuple[str, list[int]]:
    """Returns the text without its marks, and the position in `text` of each character that was removed."""
    return _MARKS.sub("", text), [match.start() for match in _MARKS.finditer(text)]
