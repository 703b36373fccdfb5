"""Reads the rows of one local file, after working out its format."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from lora_bridge.data.decoding import COMPRESSION_SUFFIXES, READ_ERRORS, format_suffix, open_bytes, table_encoding
from lora_bridge.data.json_rows import read_json_rows
from lora_bridge.data.rows import Row
from lora_bridge.data.table_rows import HeaderTest, is_table, read_lines, read_table_rows
from lora_bridge.errors import UserError

_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
# In order of preference, for a folder that has the same name in several formats.
ROW_SUFFIXES = (".parquet", *_JSON_SUFFIXES, *_TABLE_SUFFIXES)
DATA_SUFFIXES = {*ROW_SUFFIXES, *COMPRESSION_SUFFIXES, ".txt", ".xlsx"}

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_MAX_LONE_JSON_BYTES = 1 << 20
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"version https://git-lfs": "a Git LFS pointer, not the data (run `git lfs pull`)",
}


def without_nulls(value: Any) -> Any:
    """Removes the null entries of nested dicts.

    Arrow gives each nested object the keys of all the others, as nulls, and a chat template would print them.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield Row(f"{path}, row {number}", {key: without_nulls(value) for key, value in row.items()})
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file ({error}). Copy or write it again.") from None


def _read_text_rows(stream: TextIO, name: str) -> Iterator[Row]:
    """Yields each line that is not blank as a row with the column `text`."""
    for number, line in enumerate(read_lines(stream, name), start=1):
        if line.strip():
            yield Row(f"{name}, line {number}", {"text": line.removesuffix("\n")})


def _read(path: Path, is_header: HeaderTest) -> Iterator[Row]:
    name = str(path)
    suffix = format_suffix(path)
    with open_bytes(path) as binary:
        head = binary.read(4096)
        binary.seek(0)
        if head.startswith(b"PAR1"):
            yield from _read_parquet(path)
            return
        for magic, kind in _UNSUPPORTED.items():
            if head.startswith(magic):
                raise UserError(f"{path} is {kind}. Give JSONL, JSON, CSV, Parquet or plain text.")
        encoding: str = json.detect_encoding(head)
        looks_like_json = _JSON_START.match(head.decode(encoding, "ignore"))
        is_json = suffix in _JSON_SUFFIXES or (looks_like_json and suffix not in _TABLE_SUFFIXES)
        if not is_json:
            encoding = table_encoding(binary, name)
        # Bytes that are not UTF-8 become surrogates, which are refused later, where the line and field are known.
        errors = "strict" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        with io.TextIOWrapper(binary, encoding, errors) as stream:
            if is_json:
                yield from read_json_rows(stream, name)
            elif suffix == ".txt" and not is_table(stream, name, is_header):
                yield from _read_text_rows(stream, name)
            else:
                yield from read_table_rows(stream, name, is_header)


def read_file(path: Path, is_header: HeaderTest) -> Iterator[Row]:
    """Yields the rows of a JSON, JSONL, CSV, Parquet or text file. `is_header` picks out a CSV's header line."""
    try:
        yield from _read(path, is_header)
    except READ_ERRORS as error:
        raise UserError(f"Cannot read {path}: {error}. Check that the file is whole and readable.") from None


def lone_json_value(path: Path) -> Any:
    """Returns the content of a small .json file that is one value and no array of objects, or else None.

    Such a file is one row, or else a record about the data, as stats.json is.
    """
    try:
        if path.suffix.lower() != ".json" or path.stat().st_size > _MAX_LONE_JSON_BYTES:
            return None
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):  # Reading its rows will name the fault.
        return None
    return None if isinstance(value, list) and any(isinstance(item, dict) for item in value) else value
