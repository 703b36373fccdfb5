"""A mixture that is trained by epochs: its metrics, and resuming in the middle of an epoch."""

import signal

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from lora_bridge.data.sft import load_sft_data
from lora_bridge.errors import UserError
from lora_bridge.trainer.session import run_training
from tests.support.ranks import Ranks
from tests.trainer.mixtures import mixture_overrides
from tests.trainer.runs import Run, assert_close, assert_identical, grpo_overrides
from tests.trainer.test_loop import mean_loss

two_ranks = Ranks(2)
SETTINGS = ("train.epochs=2", "train.warmup_steps=0.25", "train.schedule=linear", "train.keep_best=true")


@pytest.fixture(scope="module")
def whole(recipe_file, cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    return Run(recipe_file, folder / "whole", *mixture_overrides(folder), *SETTINGS).train()


@pytest.fixture
def stopped(whole, tmp_path, before_step):
    """Stopped at 1.25 epochs, and before the evaluation that was due then."""
    before_step(3, lambda: signal.raise_signal(signal.SIGTERM))
    return Run(whole.recipe_file, tmp_path / "run", *whole.overrides).train(status=143)


def test_the_metrics_have_the_epoch_and_each_sources_share_and_loss(whole):
    assert whole.column("epoch") == pytest.approx([5 * step / 12 for step in range(1, 6)])
    assert whole.column("lr") == pytest.approx([0.005, 0.01, 0.01, 0.02 / 3, 0.01 / 3])
    assert [line["step"] for line in whole.lines() if "eval_loss" in line] == [3, 5]
    assert round(5 * sum(whole.column("share/sums.csv"))) in (12, 13)

    recipe = whole.recipe()
    held_out = load_sft_data(recipe.data, AutoTokenizer.from_pretrained(recipe.model.path)).eval
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(recipe.model.path), whole.folder / "adapter")
    expected = {f"eval_loss/{name}": mean_loss(model, rows) for name, rows in held_out.splits.items()}
    reported = {key: value for key, value in whole.lines()[-1].items() if key.startswith("eval_")}
    assert reported == pytest.approx(expected | {"eval_loss": mean_loss(model, held_out)}, rel=1e-5)


def test_it_resumes_bit_for_bit_in_the_middle_of_an_epoch(stopped, whole):
    assert stopped.column("eval_loss") == [None] * 3
    assert_identical(stopped.train(), whole)
    for name in ("epoch", "share/chat.jsonl", "eval_loss", "eval_loss/sums.csv"):
        assert stopped.column(name) == whole.column(name)


def train_on_this_rank(run):
    return run_training(run.recipe(), "transformers")


def test_it_resumes_on_two_processes_up_to_rounding(stopped, whole):
    assert two_ranks.run(train_on_this_rank, stopped) == [0, 0]
    assert_close(stopped, whole)
    assert stopped.column("tokens") == whole.column("tokens")
    for step in (3, 5):
        losses = [run.lines()[step - 1]["eval_loss/sums.csv"] for run in (stopped, whole)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_other_weights_and_fewer_epochs_are_refused_and_the_saved_recipe_continues(stopped, whole):
    with pytest.raises(UserError, match="other rows or tokens"):
        stopped.train(whole.overrides[0].replace("weight: 1.5", "weight: 2"))
    with pytest.raises(UserError, match=r"reached step 3, and train\.epochs makes 2 steps"):
        stopped.train("train.epochs=0.5")
    again = Run(stopped.folder / "recipe.yaml", stopped.folder)
    assert again.train("train.epochs=2.5").column("step")[-1] == 6
    assert not list(stopped.folder.glob("recipe.original*"))


def test_grpo_mixes_counts_epochs_and_keeps_its_highest_reward(whole, tmp_path):
    grpo = grpo_overrides(whole.recipe_file, whole.folder / "adapter")
    run = Run(whole.recipe_file, tmp_path, *whole.overrides, *grpo, "train.epochs=0.5", "train.eval_every=1").train()
    assert run.column("epoch")[-1] == 0.5
    for line in run.lines():
        assert line["eval_reward"] == pytest.approx((line["eval_reward/chat.jsonl"] + line["eval_reward/sums.csv"]) / 2)
    rewards = run.column("eval_reward")
    assert run.best_step() == rewards.index(max(rewards)) + 1
