"""Resuming on the Megatron engine, at other layouts and across engines. megatron_ranks.py holds the runs."""

import shutil
from importlib.util import find_spec

import pytest

from tests.launch import launch
from tests.trainer.runs import Run, assert_close, assert_identical

pytestmark = pytest.mark.skipif(
    not (find_spec("megatron") and find_spec("megatron.bridge")), reason="needs Megatron-Bridge"
)


@pytest.fixture(scope="module")
def run_named(recipe_file, tmp_path_factory, cache):
    root = tmp_path_factory.mktemp("layouts")
    Run(recipe_file, root / "from-transformers").train("train.steps=3")
    launch("tests.trainer.megatron_ranks", recipe_file, root, ranks=1, env={"CUDA_VISIBLE_DEVICES": ""})
    shutil.copytree(root / "half", root / "transformers")
    Run(recipe_file, root / "transformers").train()
    return lambda name: Run(recipe_file, root / name)


@pytest.mark.parametrize("task", ["sft", "grpo"])
def test_three_steps_and_three_more_equal_six_in_bf16(run_named, task):
    assert_identical(run_named(f"{task}-halves"), run_named(f"{task}-whole"))


@pytest.mark.parametrize("layout", ["pp2", "dp4", "transformers"])
def test_a_checkpoint_of_tp2_ep2_continues_elsewhere(run_named, layout):
    assert run_named(layout).lines()[:3] == run_named("half").lines()
    assert_close(run_named(layout), run_named("whole"))


def test_a_checkpoint_of_the_transformers_engine_continues_at_tp2_ep2(run_named, uninterrupted):
    assert_close(run_named("from-transformers"), uninterrupted)
