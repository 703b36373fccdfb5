"""GRPO on two ranks equals GRPO in one process, with routing replay too. One launch serves all the checks."""

from importlib.util import find_spec

import pytest

from tests.launch import launch
from tests.tasks.grpo.steps import save_model

HAS_BRIDGE = find_spec("megatron") is not None and find_spec("megatron.bridge") is not None
MEGATRON_LAYOUTS = ["tp2+ep2", "pp2", "cp2"]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    for family in ("gpt_oss", "qwen3_moe"):
        save_model(folder / family, family)
    layouts = ["dp2", *(MEGATRON_LAYOUTS if HAS_BRIDGE else [])]
    return launch("tests.tasks.grpo.two_ranks", folder, *layouts, ranks=2, env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("check", ["server", "dp2", *MEGATRON_LAYOUTS])
def test_both_ranks_pass(check, output):
    if check in MEGATRON_LAYOUTS and not HAS_BRIDGE:
        pytest.skip("needs Megatron-Bridge")
    assert output.count(f"ok {check}") == 2
