"""Reads CSV and TSV files as spreadsheets save them. Every cell stays text."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import TextIO

from lora_bridge.data.rows import MAX_ROW_CHARS, Row, RowError, too_large

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 50

HeaderTest = Callable[[list[str]], bool]


def _lines(stream: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARS:
            raise too_large().at(f"{name}, line {number}")
        yield line.removeprefix("\ufeff")


def _find_header(lines: list[str], is_header: HeaderTest) -> tuple[int, str]:
    """Returns the index and the delimiter of the header line.

    If no line passes `is_header`, the first one is taken, so that the error that follows lists its columns.
    """
    candidates = []
    for index, line in enumerate(lines):
        if line.strip():
            splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in _DELIMITERS}
            delimiters = sorted(splits, key=lambda mark: -len(splits[mark]))
            candidates.append((index, delimiters[0]))
            for delimiter in delimiters:
                if is_header(splits[delimiter]):
                    return index, delimiter
    return candidates[0] if candidates else (0, ",")


def read_table_rows(stream: TextIO, name: str, is_header: HeaderTest) -> Iterator[Row]:
    """Yields the rows below the first line that `is_header` accepts, skipping empty rows and repeats of the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS + 1))
    lines = _lines(stream, name)
    top = list(islice(lines, _MAX_TITLE_LINES + 1))
    if not top:
        return
    start, delimiter = _find_header(top, is_header)
    spaced = f"{delimiter} " in top[start]
    reader = csv.reader(chain(top[start:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    while True:
        where = f"{name}, line {start + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            fix = "Close each quoted cell, and double the quotes inside it."
            raise RowError(f"not valid CSV ({error}). {fix}").at(where) from None
        if cells is None:
            return
        if not "".join(cells).strip() or cells == header:
            continue
        if not header:
            header = cells
            if twice := [cell for cell, count in Counter(header).items() if cell.strip() and count > 1]:
                raise RowError(f"column {twice[0]!r} appears twice. Rename one.").at(where)
            continue
        if "".join(cells[len(header) :]).strip():
            fix = f"Put quotes around cells that contain {delimiter!r}."
            raise RowError(f"the row has {len(cells)} cells and the header {len(header)}. {fix}").at(where)
        padded = chain(cells, [None] * (len(header) - len(cells)))
        yield Row(where, {column: cell for column, cell in zip(header, padded, strict=False) if column.strip()})
