"""Reads CSV and TSV files as spreadsheets save them. Every cell stays text."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import TextIO

from lora_bridge.data.rows import MAX_ROW_CHARS, Row, RowError, too_large, warn_once

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 50

HeaderTest = Callable[[list[str]], bool]


def read_lines(stream: TextIO, name: str) -> Iterator[str]:
    """Yields the stream's lines, and raises at one that is over the limit for a row."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARS:
            raise too_large().at(f"{name}, line {number}")
        yield line.removeprefix("\ufeff")


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _top_lines(stream: TextIO, name: str) -> list[str]:
    """Returns the lines among which the header must be, and goes back to the start of the stream."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS + 1))
    top = list(islice(read_lines(stream, name), _MAX_TITLE_LINES + 1))
    stream.seek(0)
    return top


def _find_header(lines: list[str], is_header: HeaderTest) -> tuple[int, str]:
    """Returns the index and the delimiter of the header line.

    If no line passes `is_header`, the first one is taken, so that the error that follows lists its columns.
    """
    candidates = []
    for index, line in enumerate(lines):
        if line.strip():
            splits = {mark: _split(line, mark) for mark in _DELIMITERS}
            delimiters = sorted(splits, key=lambda mark: -len(splits[mark]))
            candidates.append((index, delimiters[0]))
            for delimiter in delimiters:
                if is_header(splits[delimiter]):
                    return index, delimiter
    return candidates[0] if candidates else (0, ",")


def is_table(stream: TextIO, name: str, is_header: HeaderTest) -> bool:
    """Tells whether a text file is a table and not prose: it has a header, or equally many tabs in its first lines."""
    top = [line.strip() for line in _top_lines(stream, name) if line.strip()]
    if not top:
        return False
    start, delimiter = _find_header(top, is_header)
    cells = _split(top[start], delimiter)
    # Below other lines, a line of one word such as "Text" is a heading in prose.
    if is_header(cells) and (start == 0 or len(cells) > 1):
        return True
    return "\t" in top[0] and len({line.count("\t") for line in top}) == 1


def _quotes_are_text(lines: Iterator[str]) -> bool:
    """Tells whether a TSV was written by joining cells with tabs, so that a quote at a cell's start is part of it.

    Then every line is a whole row, and some line is not valid by CSV's rules for quotes.
    """
    num_tabs = next(lines).count("\t")
    breaks_rules = False
    for line in lines:
        if line.strip() and line.count("\t") != num_tabs:
            return False
        if not breaks_rules and '"' in line:
            try:
                next(csv.reader([line], delimiter="\t", strict=True))
            except csv.Error:
                breaks_rules = True
    return breaks_rules


def read_table_rows(stream: TextIO, name: str, is_header: HeaderTest) -> Iterator[Row]:
    """Yields the rows below the first line that `is_header` accepts, skipping empty rows and repeats of the header."""
    top = _top_lines(stream, name)
    if not top:
        return
    start, delimiter = _find_header(top, is_header)
    if titles := [line.strip() for line in top[:start] if line.strip() and not line.startswith("sep=")]:
        warn_once(f"{name} has its header on line {start + 1}. What is above it is left out: {titles[0][:60]!r}.")

    def lines() -> Iterator[str]:
        stream.seek(0)
        return islice(read_lines(stream, name), start, None)

    has_quoting = delimiter != "\t" or '"' in top[start] or not _quotes_are_text(lines())
    reader = csv.reader(
        lines(),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in top[start],
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
        strict=True,
    )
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
