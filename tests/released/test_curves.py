"""Training gives the loss, gradient norm, reward and every other metric that it gave in the release."""

import pytest
import torch

from tests.released import runs


@pytest.mark.parametrize("family", runs.FAMILIES)
@pytest.mark.parametrize("engine", runs.ENGINES)
@pytest.mark.parametrize("task", ["sft", "grpo"])
def test_six_steps_from_an_adapter(task, engine, family, tmp_path):
    runs.train_from_adapter(runs.FIXTURES, tmp_path, task, engine, family)
    runs.assert_same_curves(runs.curves_of(tmp_path), runs.recorded("curves", f"{task}-{engine}-{family}"))


@pytest.mark.parametrize("engine", runs.ENGINES)
def test_a_seed_gives_the_same_start(engine, tmp_path):
    draws = torch.empty(8).uniform_(generator=torch.Generator().manual_seed(0))
    if draws.tolist() != pytest.approx(runs.recorded("uniform_draws")):
        pytest.skip("this torch draws other random numbers than the one that recorded the run")
    runs.train(runs.FIXTURES / "sft.yaml", tmp_path, engine, "gpt_oss", f"train.steps={runs.STORED_STEPS}")
    runs.assert_same_curves(runs.curves_of(tmp_path), runs.curves_of(runs.FIXTURES / "sft-run"))
