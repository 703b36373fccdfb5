"""Reads JSONL files and JSON arrays one row at a time, and knows the line on which each row starts.

The standard library parses each row, and this module only finds where rows begin. A streaming parser such as ijson
would report no line numbers, refuse the NaN that pandas writes, and respell a label such as 1e5.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from lora_bridge.data.rows import MAX_ROW_CHARS, Row, RowError, too_deep, too_large

_CHUNK_CHARS = 1 << 16
# Files that were joined with `cat` have byte-order marks in the middle.
_CONTENT = re.compile(r"[^\s\ufeff]")


class _FloatWithSpelling(float):
    """A float whose `str` is its spelling in the file, so that the answer 1.50 does not become "1.5"."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


def _object_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise RowError(f"field {key!r} appears twice. Keep one.")
    return result


_DECODER = json.JSONDecoder(parse_float=_FloatWithSpelling, object_pairs_hook=_object_without_duplicates)


def parse_json_cell(text: str, field: str) -> Any:
    """Parses a field that holds JSON as text, as a list of messages must in a CSV file."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise RowError(f"field {field!r} should hold JSON, but does not ({error}).") from None


class _JsonCursor:
    """Moves through a stream of JSON and counts its lines, with little more than one row in memory."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._buffer = ""
        self._position = 0
        self.line = 1

    def _read_more(self) -> bool:
        rest = self._buffer[self._position :]
        more = self._stream.read(max(_CHUNK_CHARS, len(rest)))  # Doubling keeps a long row's retries linear.
        if more:
            self._buffer = rest + more
            self._position = 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def peek(self) -> str:
        """Skips white space and returns the next character without consuming it, or "" at the end of the stream."""
        while not (match := _CONTENT.search(self._buffer, self._position)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(match.start())
        return match.group()

    def skip(self) -> None:
        self._position += 1

    def take_value(self) -> Any:
        """Parses and consumes the next JSON value, reading more of the stream until it is complete."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more input cannot fix a fault that has a line end after it.
                may_be_cut = self._buffer.find("\n", error.pos) < 0
                if may_be_cut and len(self._buffer) - self._position > MAX_ROW_CHARS:
                    raise too_large() from None
                if may_be_cut and self._read_more():
                    continue
                line = self.line + self._buffer.count("\n", self._position, error.pos)
                near = self._buffer[max(self._position, error.pos - 20) : error.pos + 20]
                raise RowError(f"not valid JSON ({error.msg}: line {line}, near {near!r}). Fix the row.") from None
            except RecursionError:
                raise too_deep() from None
            except ValueError as error:  # A repeated key, or an integer of thousands of digits.
                raise RowError(str(error)) from None
            if end - self._position > MAX_ROW_CHARS:
                raise too_large()
            self._move_to(end)
            return value


def read_json_rows(stream: TextIO, name: str) -> Iterator[Row]:
    """Yields the JSON objects of a stream, whether they follow one another or are the items of an array."""
    cursor = _JsonCursor(stream)
    in_array = False
    count = 0
    while character := cursor.peek():
        where = f"{name}, line {cursor.line}"
        if character in (",", "]" if in_array else "["):
            in_array ^= character != ","
            cursor.skip()
            continue
        count += 1
        if in_array:  # A whole array is often one line.
            where += f" (row {count})"
        if character != "{":
            raise RowError(f"a row must be a JSON object, {{...}}, but this one starts with {character!r}.").at(where)
        try:
            values = cursor.take_value()
        except RowError as error:
            raise error.at(where) from None
        yield Row(where, values)
    if in_array:
        raise RowError("the array has no closing ']'. Is the file cut short?").at(f"{name}, line {cursor.line}")
