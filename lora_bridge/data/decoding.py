"""Turns a file's bytes into text: undoes its compression, and finds its encoding."""

import bz2
import gzip
import json
import lzma
import re
import sys
import zlib
from pathlib import Path
from typing import IO, Any

from lora_bridge.data.rows import warn_once

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
READ_ERRORS = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError)

_OPENERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,  # pzstd starts with a skippable frame.
}
_CHUNK_BYTES = 1 << 20


def open_bytes(path: Path) -> IO[bytes]:
    """Opens a file for reading, and decompresses it if its first bytes call for that, whatever its name."""
    with path.open("rb") as file:
        head = file.read(16)
    opener = next((opener for magic, opener in _OPENERS.items() if re.match(magic, head)), open)
    return opener(path, "rb")


def format_suffix(path: Path) -> str:
    """Returns the suffix that names a file's format, in lower case: ".jsonl" for "A.JSONL.gz"."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSION_SUFFIXES else name.suffix


def table_encoding(file: IO[bytes], name: str) -> str:
    """Returns the encoding of a table or plain text: a Unicode one, or Windows-1252, in which Excel saves a CSV.

    The first stretch that is not ASCII decides. Windows-1252 gets a warning, since nothing in a file can prove it.
    """
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    if encoding != "utf-8":
        return encoding
    while (chunk := file.read(_CHUNK_BYTES)) and chunk.isascii():
        pass
    chunk += file.read(_CHUNK_BYTES)
    file.seek(0)
    if not _is_western(chunk):
        return encoding
    example = re.findall(r".{0,15}[^\0-\x7f].{0,15}", chunk.decode("cp1252", "replace"))[0]
    warn_once(f"{name} is not UTF-8, and is read as Windows-1252: {example!r}. If that is wrong, save it as UTF-8.")
    return "cp1252"


def _is_western(sample: bytes) -> bool:
    """Tells whether `sample` looks like Windows-1252: its non-ASCII bytes are not UTF-8, and come in short runs.

    Accents and quotes stand alone. In the code pages of other scripts, such as Cyrillic or Chinese, whole words are
    made of such bytes.
    """
    if not sample.decode("utf-8", "ignore").isascii():
        return False
    lengths = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
    return sum(length for length in lengths if length > 3) < sum(lengths) / 4
