"""Runs checks on one build of Transformer Engine (TE). A release's Python source is fetched on first use."""

import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path

from lora_bridge.cpu_runtime import enable_cpu_runtime
from tests.support.packages import CACHE, python_path
from tests.support.ranks import Ranks, checks_in

# What must hold on every release.
RELEASE_CHECKS = checks_in("tests.vendors.release_checks", "tests.vendors.rocm_checks")


@contextmanager
def te_release(version: str) -> Iterator[Ranks]:
    """Yields a process that has this release. Each check gets a new fork, as the backends remember what they found."""
    source = te_source(version)
    prepare = f"{__name__}:import_te"
    with closing(Ranks(prepare=prepare, join=False, fresh=True, env=python_path(source))) as process:
        assert process.run(imported_te)[0].is_relative_to(source)
        yield process


def import_te() -> None:
    import_module("torch._dynamo")
    enable_cpu_runtime()


def imported_te() -> Path:
    return Path(sys.modules["transformer_engine"].__file__)


def te_source(version: str) -> Path:
    """Returns a folder to put on `sys.path`. Each release is a wheel of 1 MB, kept in the cache folder."""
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
