"""DPO and distillation train on Megatron's layouts as they do in one process, and resume there."""

import pytest

from tests.support.ranks import HAS_BRIDGE
from tests.tasks.distill.test_distill import DISTILL
from tests.tasks.dpo.test_dpo import DPO
from tests.trainer.runs import assert_close, assert_identical
from tests.trainer.test_resume_on_megatron import SHARDED, train_on_megatron

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")]


@pytest.mark.parametrize("task", ["dpo", "distill from a model", "distill from an adapter"])
def test_tp2_ep2_and_pp2_equal_one_process(task, new_run, tiny_folder):
    settings = {
        "dpo": (*DPO, f"lora.init_from={tiny_folder}/sft/adapter"),
        "distill from a model": (*DISTILL, f"distill.teacher={tiny_folder}/teacher"),
        "distill from an adapter": (*DISTILL, f"distill.teacher={tiny_folder}/sft/adapter"),
    }[task]
    # With its usual eps, Adam turns the rounding noise in a tiny gradient into a whole step.
    settings = (*settings, "data.eval_rows=2", "train.eps=1e-4")
    alone = new_run("alone", *settings).train()
    sharded = train_on_megatron(new_run("sharded", *settings, *SHARDED))
    for run in (sharded, train_on_megatron(new_run("piped", *settings, "parallel.pp=2"))):
        assert_close(run, alone)
        held_out = {name: value for name, value in alone.lines()[-1].items() if name.startswith("eval_")}
        assert {name: run.lines()[-1][name] for name in held_out} == pytest.approx(held_out, abs=1e-4)
    halves = train_on_megatron(new_run("halves", *sharded.overrides), "train.steps=2")
    assert_identical(train_on_megatron(halves), sharded)
