"""The CPU runtime changes how Megatron and TE are imported, so every check of it runs in another process."""

import subprocess
import sys

import pytest

from tests.launch import ROOT, launch, rank_results

CHECKS = [
    "linear_layers",
    "grouped_linear",
    "optimizer",
    "rope",
    "attention",
    "attention_under_context_parallelism",
    "attention_refusals",
    "uneven_all_gather",
    "short_sends_are_buffered",
    "device_generator",
    "groups_do_not_pile_up",
    "missing_kernel",
    "other_code_sees_no_gpu",
]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runtime")
    launch("tests.cpu_runtime.run_checks", folder, ranks=2)
    return rank_results(folder, ranks=2)


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(failures, check):
    for of_rank in failures:
        assert sorted(of_rank) == sorted(CHECKS)
        assert of_rank[check] is None, of_rank[check]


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
