"""Caches the bytecode of modules that were rewritten for the CPU. In `__pycache__`, a GPU run would pick it up."""

import contextlib
import hashlib
import importlib.util
import marshal
import os
import sys
import tempfile
from pathlib import Path
from types import CodeType

from lora_bridge.cache import cache_folder
from lora_bridge.cpu_runtime import retarget

_COMPILER = importlib.util.MAGIC_NUMBER + bytes([sys.flags.optimize]) + Path(retarget.__file__).read_bytes()


def retargeted_code(source: bytes, path: str, *, claim_cuda: bool) -> CodeType:
    """Returns `compile_retargeted`'s result, from the cache if possible.

    An entry's name is a hash of everything that it depends on, so none is ever stale.
    """
    key = hashlib.sha256(b"\0".join([_COMPILER, os.fsencode(path), bytes([claim_cuda]), source])).hexdigest()
    entry = cache_folder() / "cpu-bytecode" / key
    with contextlib.suppress(OSError, EOFError, ValueError):
        return marshal.loads(entry.read_bytes())
    code = retarget.compile_retargeted(source, path, claim_cuda=claim_cuda)
    with contextlib.suppress(OSError):  # a read-only home only costs time
        _write_atomically(entry, marshal.dumps(code))
    return code


def _write_atomically(entry: Path, content: bytes) -> None:
    """Writes to a temporary file and renames it, since ranks write the same entry at once and others read it."""
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=entry.parent, delete=False) as draft:
        draft.write(content)
    os.replace(draft.name, entry)
