"""Runs checks against several builds of Transformer Engine (TE) on the CPU runtime.

A process can hold one TE, and the backends remember what they found. So torch is imported once, each build gets a
fork of that process, and each check a fork of its build's.
"""

import importlib
import json
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tests.vendors.wheels import te_source

_SECONDS_PER_CHECK = 300


def run_checks(version: str, modules: Sequence[str]) -> dict[str, str | None]:
    """Runs each `check_*` function of `modules` on a release, or on "installed". Gives each traceback, or None."""
    for slow_import in ("torch", "torch._dynamo", "torch.distributed.fsdp", "lora_bridge.cpu_runtime.extension"):
        importlib.import_module(slow_import)
    results, failure = _in_fork(partial(_check_build, version, modules))
    return {"import": failure} if failure else results


def _check_build(version: str, modules: Sequence[str]) -> dict[str, str | None]:
    from lora_bridge.cpu_runtime import enable_cpu_runtime

    if version != "installed":
        sys.path.insert(0, str(te_source(version)))
    enable_cpu_runtime()
    if version != "installed":
        assert Path(str(sys.modules["transformer_engine"].__file__)).is_relative_to(te_source(version))
    checks = {name: check for module in modules for name, check in checks_of(module).items()}
    return {name: _in_fork(check, _SECONDS_PER_CHECK)[1] for name, check in checks.items()}


def checks_of(module: str) -> dict[str, Callable[[], None]]:
    members = vars(importlib.import_module(f"tests.vendors.{module}"))
    return {name: check for name, check in members.items() if name.startswith("check_")}


def _in_fork(function: Callable[[], Any], seconds: int = 0) -> tuple[Any, str | None]:
    """The result of `function`, or else what went wrong."""
    with tempfile.TemporaryFile("w+") as channel:
        if not (child := os.fork()):
            outcome: tuple[Any, str | None]
            status = 1
            try:
                signal.alarm(seconds)
                try:
                    outcome = function(), None
                except BaseException:  # pytest's own failures are not Exceptions
                    outcome = None, traceback.format_exc()
                json.dump(outcome, channel)
                channel.flush()
                status = 0
            finally:
                os._exit(status)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            return None, f"the process ended with status {status}"
        channel.seek(0)
        result, failure = json.load(channel)
        return result, failure


if __name__ == "__main__":
    plan = json.loads(sys.argv[1])
    Path(sys.argv[2]).write_text(json.dumps({version: run_checks(version, plan[version]) for version in plan}))
