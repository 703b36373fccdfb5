"""The Python source of Transformer Engine's releases, fetched on first use and kept in the user's cache folder."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.packages import CACHE

# The last patch of each minor release, grouped by the layout of the private grouped-linear call.
RELEASES_BY_LAYOUT = (
    ("2.8.0", "2.9.0"),
    ("2.10.0",),
    ("2.11.0", "2.12.0", "2.13.0", "2.14.1"),
    ("2.15.0", "2.16.1"),
    ("2.17.1",),
    ("2.18.0",),
    ("2.19.0",),
    ("2.20.2",),
    ("2.21.0",),
)


def te_source(version: str) -> Path:
    """A folder to put on `sys.path`."""
    cache = CACHE / "te-releases"
    folder = cache / version
    if folder.is_dir():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest", scratch]
        done = subprocess.run([*download, f"transformer-engine=={version}"], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"pip could not fetch transformer-engine {version}:\n{done.stderr}")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(Path(scratch, "source"))
        try:
            Path(scratch, "source").rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another run was quicker
                raise
    return folder
