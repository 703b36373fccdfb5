"""Caches tokenised rows on disk. One process builds an entry, and all processes memory-map it.

An entry is a folder. `tokens.bin` (int32) and `extras.bin` (bytes: a loss mask, or JSON) hold the rows end to end;
`ends.bin` (int64) holds where each row ends in the two; `meta.json` holds their sizes, the report and the fingerprints.
"""

import hashlib
import json
import os
import shutil
import struct
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from lora_bridge.cache import cache_folder
from lora_bridge.data.report import Report
from lora_bridge.errors import UserError

# Raise this whenever the same input would give other tokens, masks or files.
FORMAT_VERSION = 2
_FILES = ("tokens.bin", "extras.bin", "ends.bin")


class Record(NamedTuple):
    """Holds one tokenised row on its way into the cache."""

    token_ids: list[int]
    extra: bytes  # what the row type keeps besides the tokens: a loss mask, or JSON
    target: bytes  # what the fingerprint covers besides the tokens
    fields: bytes = b""  # what else of the row can change training, such as the columns that a reward reads


# Yields the records to cache. It notes dropped and changed rows in the report that it is given.
Producer = Callable[[Report], Iterable[Record]]


class Store:
    """Reads one entry of the cache. Opening it raises if a file is missing or cut short."""

    def __init__(self, folder: Path) -> None:
        meta = json.loads((folder / "meta.json").read_bytes())
        if meta["sizes"] != [(folder / name).stat().st_size for name in _FILES]:
            raise ValueError(f"{folder} is cut short")
        self.fingerprint: str = meta["fingerprint"]
        self.fields_fingerprint: str = meta["fields_fingerprint"]
        self.report = Report(**meta["report"])
        self._tokens = np.memmap(folder / "tokens.bin", "<i4", "r")
        self._extras = np.memmap(folder / "extras.bin", "u1", "r")
        self._ends = np.memmap(folder / "ends.bin", "<i8", "r").reshape(-1, 2)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def lengths(self) -> NDArray[np.int64]:
        """Returns the number of tokens in each record."""
        return np.diff(self._ends[:, 0])

    def read(self, index: int) -> tuple[NDArray[np.int64], bytes]:
        """Returns the token ids and the `extra` bytes of one record."""
        (token_start, extra_start), (token_end, extra_end) = self._ends[index : index + 2].tolist()
        return np.array(self._tokens[token_start:token_end], np.int64), self._extras[extra_start:extra_end].tobytes()


def _write(folder: Path, produce: Producer) -> None:
    report = Report()
    digest = hashlib.sha256()
    fields_digest = hashlib.sha256()
    with ExitStack() as stack:
        tokens, extras, ends, meta = files = [
            stack.enter_context((folder / name).open("wb")) for name in (*_FILES, "meta.json")
        ]
        num_tokens = num_extra = 0
        ends.write(struct.pack("<2q", 0, 0))
        for token_ids, extra, target, fields in produce(report):
            packed = struct.pack(f"<{len(token_ids)}i", *token_ids)
            tokens.write(packed)
            num_tokens += len(token_ids)
            num_extra += extras.write(extra)
            ends.write(struct.pack("<2q", num_tokens, num_extra))
            digest.update(struct.pack("<2q", len(token_ids), len(target)) + packed + target)
            fields_digest.update(fields)
        sizes = [file.tell() for file in (tokens, extras, ends)]
        fingerprints = {"fingerprint": digest.hexdigest(), "fields_fingerprint": fields_digest.hexdigest()}
        meta.write(json.dumps({**fingerprints, "report": vars(report), "sizes": sizes}).encode())
        for file in files:
            file.flush()
            os.fsync(file.fileno())


def _open_if_whole(folder: Path) -> Store | None:
    try:
        return Store(folder)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def cached_store(key: object, produce: Producer) -> Store:
    """Opens the entry for `key`, which is any JSON value, building it from `produce` if it is missing or damaged.

    Of several processes, one builds and the others wait.
    """
    name = hashlib.sha256(json.dumps(key, default=str).encode()).hexdigest()[:32]
    folder = cache_folder() / f"data-v{FORMAT_VERSION}" / name
    if (store := _open_if_whole(folder)) is not None:
        return store
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if (store := _open_if_whole(folder)) is not None:
                return store
            try:
                partial.mkdir(exist_ok=True)  # A builder that was killed leaves one.
                _write(partial, produce)
                shutil.rmtree(folder, ignore_errors=True)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return Store(folder)
    except OSError as error:
        raise UserError(
            f"Cannot write the data cache in {folder.parent}: {error}. "
            "Free some space, or set LORA_BRIDGE_CACHE to a folder that you can write to."
        ) from None
