"""The TE backend and the ROCm fallback, on Transformer Engine's real Python."""

import json

import pytest

from tests.launch import launch
from tests.vendors.forks import checks_of

_PLAN = {"installed": ["release_checks", "rocm_checks"], "2.14.1": ["derived_checks"]}
_CASES = [(build, check) for build, modules in _PLAN.items() for module in modules for check in checks_of(module)]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    path = tmp_path_factory.mktemp("te") / "failures.json"
    launch("tests.vendors.forks", json.dumps(_PLAN), path, ranks=1)
    return json.loads(path.read_text())


@pytest.mark.parametrize(("build", "check"), _CASES)
def test_on_real_source(failures, build, check):
    if failure := failures[build].get("import") or failures[build][check]:
        pytest.fail(failure, pytrace=False)
