"""Imports the user's code that a recipe names as `file.py`, `module`, `file.py:name` or `module:name`."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from lora_bridge.errors import UserError, did_you_mean


def names_module(source: str) -> bool:
    """Tells whether `source` has the form of a Python file's path or of a module's name."""
    return source.endswith(".py") or all(part.isidentifier() for part in source.split("."))


def names_member(spec: str) -> bool:
    """Tells whether `spec` has the form `file.py:name` or `module:name`."""
    source, _, name = spec.rpartition(":")
    return names_module(source) and name.isidentifier()


def import_source(source: str) -> ModuleType:
    """Imports a file or a module. A process can import one file this way."""
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source).expanduser().absolute()
    if not os.path.isfile(path):
        raise UserError(f"there is no file {path}.")
    sys.path.insert(0, str(path.parent))  # As for a script: it may import the files beside it.
    os.environ["LORA_BRIDGE_USER_FILE"] = str(path)
    return importlib.import_module("lora_bridge.workers.user_file")


def import_callable(spec: str, kind: str = "function") -> Callable[..., Any]:
    """Imports the function or class that `spec` refers to. `kind` is the word for it in an error."""
    source, _, name = spec.rpartition(":")
    module = import_source(source)
    found = getattr(module, name, None)
    if not callable(found):
        others = [other for other, value in vars(module).items() if inspect.isfunction(value) or inspect.isclass(value)]
        raise UserError(f"{source} has no {kind} {name!r}.{did_you_mean(name, others)}")
    return found


def is_async(function: Callable[..., Any]) -> bool:
    """Tells whether `function`, which may be an object with `__call__`, is declared `async`."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
