"""Installs packages that a test needs beside the environment's, on first use, in the cache folder."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from lora_bridge.cache import cache_folder

# Read on import, because many tests point LORA_BRIDGE_CACHE at a temporary folder.
CACHE = cache_folder()


def installed(name: str, pip_arguments: str, timeout: float | None = None) -> Path:
    """Returns a folder to put on `sys.path`. Other arguments, or another Python, get a folder of their own."""
    key = hashlib.sha256(f"{sys.implementation.cache_tag} {pip_arguments}".encode()).hexdigest()[:12]
    folder = CACHE / "packages" / f"{name}-{key}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):  # Test processes that run side by side may want the same packages.
        if folder.is_dir():
            return folder
        with tempfile.TemporaryDirectory(dir=folder.parent) as partial:
            new = Path(partial, "new")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
            subprocess.run([*pip, "--target", new, *pip_arguments.split()], check=True, timeout=timeout)
            shutil.rmtree(new / "tests", ignore_errors=True)  # verl ships one, which would hide ours
            new.rename(folder)
    return folder


def python_path(*folders: Path) -> dict[str, str]:
    """Returns the variable that makes another process import from `folders` before the environment."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [*map(str, folders), *inherited]))}
