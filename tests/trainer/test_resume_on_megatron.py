"""A run resumes on the Megatron engine, at other layouts, and across engines."""

import shutil

import pytest

from lora_bridge.trainer.session import run_training
from tests.support.ranks import HAS_BRIDGE, MEGATRON, Ranks
from tests.trainer.runs import Run, assert_close, assert_identical, grpo_overrides

pytestmark = pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")

SHARDED = ("parallel.tp=2", "parallel.ep=2")


def train_on_megatron(run, *overrides, ranks=2):
    recipe = run.recipe("engine=megatron", *overrides)
    assert Ranks(ranks, prepare=MEGATRON).run(run_training, recipe, "megatron") == [0] * ranks
    return run


@pytest.fixture(scope="module")
def six_steps(recipe_file, tmp_path_factory, cache):
    return train_on_megatron(Run(recipe_file, tmp_path_factory.mktemp("six_steps")), *SHARDED)


@pytest.fixture(scope="module")
def three_steps(recipe_file, tmp_path_factory, cache):
    return train_on_megatron(Run(recipe_file, tmp_path_factory.mktemp("three_steps")), *SHARDED, "train.steps=3")


@pytest.mark.parametrize("task", ["sft", pytest.param("grpo", marks=pytest.mark.slow)])
def test_three_steps_and_three_more_equal_six_in_bf16(task, recipe_file, six_steps, tmp_path):
    settings = ["model.dtype=bfloat16", "lora.dropout=0.1"]
    if task == "sft":
        settings.append("parallel.ep=2")  # With two data-parallel ranks, the optimizer's state is sharded over them.
    else:
        settings += [*SHARDED, *grpo_overrides(recipe_file, six_steps.folder / "adapter")]
    whole = train_on_megatron(Run(recipe_file, tmp_path / "whole", *settings))
    halves = train_on_megatron(Run(recipe_file, tmp_path / "halves", *settings), "train.steps=3")
    assert_identical(train_on_megatron(halves), whole)


@pytest.mark.parametrize("layout", ["pp2", pytest.param("dp4", marks=pytest.mark.slow), "transformers"])
def test_a_checkpoint_of_tp2_ep2_continues_elsewhere(layout, run, three_steps, six_steps):
    shutil.copytree(three_steps.folder, run.folder)
    if layout == "pp2":
        train_on_megatron(run, "parallel.pp=2")
    elif layout == "dp4":
        train_on_megatron(run, ranks=4)
    else:
        run.train()
    assert run.lines()[:3] == three_steps.lines()
    assert_close(run, six_steps)


def test_a_checkpoint_of_the_transformers_engine_continues_at_tp2_ep2(run, uninterrupted):
    assert_close(train_on_megatron(run.train("train.steps=3"), *SHARDED), uninterrupted)
