"""The CPU runtime changes how Megatron and TE are imported, so every check of it runs in another process."""

import subprocess
import sys

import pytest
import torch

from tests.support.ranks import MEGATRON, ROOT, Ranks, check_id, checks_in

CHECKS = checks_in(*(f"tests.cpu_runtime.{topic}_checks" for topic in ("kernel", "attention", "process")))
two_ranks = Ranks(2, prepare=MEGATRON)


@pytest.mark.parametrize("check", CHECKS, ids=check_id)
def test_on_two_ranks(check):
    two_ranks.run(seed_alike)
    two_ranks.run(check)


def seed_alike():
    """The checks draw the same random inputs on both ranks."""
    torch.manual_seed(0)


def python(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)


def test_importing_changes_nothing():
    result = python(
        "import os, sys\n"
        "before = list(sys.meta_path), list(sys.path), dict(os.environ)\n"
        "from lora_bridge.cpu_runtime import cpu_runtime_enabled\n"
        "assert before == (sys.meta_path, sys.path, dict(os.environ)) and not cpu_runtime_enabled()\n"
        "assert not {'torch', 'megatron', 'transformer_engine', 'transformer_engine_torch'} & set(sys.modules)"
    )
    assert result.returncode == 0, result.stderr


def test_enabling_too_late_is_refused():
    result = python(
        "import sys, types\n"
        "sys.modules['megatron.core'] = types.ModuleType('megatron.core')\n"
        "from lora_bridge.cpu_runtime import enable_cpu_runtime\n"
        "enable_cpu_runtime()"
    )
    assert "UserError: megatron.core was imported before" in result.stderr


def test_missing_packages_name_the_install_command():
    result = python(
        "import sys\n"
        "from lora_bridge.cpu_runtime import enable_cpu_runtime\n"
        "sys.path[:] = [folder for folder in sys.path if 'site-packages' not in folder]\n"
        "enable_cpu_runtime()"
    )
    assert "needs megatron-core" in result.stderr
    assert "python -m lora_bridge.rehearsal.install" in result.stderr
