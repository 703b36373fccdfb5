"""Reads the rows of one local file, after working out its compression, encoding and format."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lora_bridge.data.json_rows import read_json_rows
from lora_bridge.data.rows import Row
from lora_bridge.data.table_rows import HeaderTest, read_table_rows
from lora_bridge.errors import UserError

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv"}
DATA_SUFFIXES = _JSON_SUFFIXES | _TABLE_SUFFIXES | {".parquet", ".gz", ".txt", ".xlsx"}

_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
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


def _read(path: Path, is_header: HeaderTest) -> Iterator[Row]:
    with path.open("rb") as raw:
        if raw.peek().startswith(b"PAR1"):
            yield from _read_parquet(path)
            return
        binary: Any = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(b"\x1f\x8b") else raw
        head = binary.read(4096)
        binary.seek(0)
        for magic, kind in _UNSUPPORTED.items():
            if head.startswith(magic):
                raise UserError(f"{path} is {kind}. Give JSONL, JSON, CSV or Parquet; text may be gzipped.")
        encoding = json.detect_encoding(head)
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        looks_like_json = head.decode(encoding, "ignore").lstrip().startswith(("{", "["))
        # Bytes that are not UTF-8 become surrogates, which are refused later, where the line and field are known.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        with io.TextIOWrapper(binary, encoding, errors) as stream:
            if suffix in _JSON_SUFFIXES or (looks_like_json and suffix not in _TABLE_SUFFIXES):
                yield from read_json_rows(stream, str(path))
            else:
                yield from read_table_rows(stream, str(path), is_header)


def read_file(path: Path, is_header: HeaderTest) -> Iterator[Row]:
    """Yields the rows of a JSON, JSONL, CSV or Parquet file. `is_header` picks out a CSV's header line."""
    try:
        yield from _read(path, is_header)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"Cannot read {path}: {error}. Check that the file is whole and readable.") from None
