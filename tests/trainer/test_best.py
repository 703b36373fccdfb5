"""train.keep_best, early stopping and the picture of the curves. The held-out results are scripted."""

import math
import os
import shlex
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from lora_bridge.errors import UserError
from lora_bridge.run_dir.adapter_choice import adapter_of_run
from lora_bridge.tasks.sft.task import SftTask
from lora_bridge.trainer import loop
from tests.support.packages import installed, python_path
from tests.trainer.mixtures import mixture_overrides
from tests.trainer.runs import Run

# By step. Step 3 is the best; step 4 ties with it.
LOSSES = [9, 5, math.nan, 2, 2, 3, 1]
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def run(recipe_file, tmp_path, monkeypatch):
    def evaluate_step(self, real=loop.TrainingLoop._evaluate_step):
        monkeypatch.setattr(SftTask, "evaluate", lambda _: {"eval_loss": LOSSES[self.step]})
        return real(self)

    monkeypatch.setattr(loop.TrainingLoop, "_evaluate_step", evaluate_step)
    overrides = ("data.eval_rows=2", "train.eval_every=1", "train.keep_checkpoints=1", "train.save_every=50")
    return Run(recipe_file, tmp_path / "a run", *overrides)


@pytest.fixture(scope="module")
def third(recipe_file, cache, tmp_path_factory):
    """The adapter after three steps, from a run that keeps no best."""
    return Run(recipe_file, tmp_path_factory.mktemp("third"), "data.eval_rows=2").train("train.steps=3").adapter()


def assert_best_is(run, step, adapter):
    assert run.best_step() == step
    torch.testing.assert_close(load_file(run.folder / "best" / WEIGHTS), adapter, rtol=0, atol=0)


def test_patience_stops_the_run_for_good_until_it_is_raised(run, third, capsys):
    assert run.train("train.patience=2").column("step")[-1] == 5
    assert_best_is(run, 3, third)
    assert run.checkpoints() == ["step-000003", "step-000005"]
    printed = capsys.readouterr().out
    assert "Stopped early, after step 5: eval_loss has not improved since step 3" in printed
    assert shlex.split(printed.splitlines()[-1])[-3:] == ["lora-bridge", "chat", str(run.folder / "best")]

    files = run.files()
    assert run.train("train.patience=2").files() == files
    assert run.train("train.patience=3").column("step")[-1] == 6
    assert_best_is(run, 6, run.adapter())


def test_a_run_that_a_lower_patience_ends_at_once_is_finished(run, before_step):
    before_step(5, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.train("train.patience=3", "train.save_every=4")
    files = run.train("train.patience=1").files()
    assert run.column("step")[-1] == 4
    assert run.train("train.patience=1").files() == files


def test_a_run_that_went_on_without_its_best_stands_for_its_last_adapter(run):
    assert adapter_of_run(run.train("train.keep_best=true", "train.steps=1").folder) == run.folder / "best"
    assert adapter_of_run(run.train("train.steps=2").folder) == run.folder / "adapter"


def test_a_kill_before_the_copy_and_a_signal_before_an_evaluation_lose_nothing(run, third, monkeypatch, before_step):
    def publish_until_killed(folder, best, real=loop.publish_best):
        if best.step == 3:
            raise ZeroDivisionError
        real(folder, best)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "publish_best", publish_until_killed)
        with pytest.raises(ZeroDivisionError):
            run.train("train.patience=2")
    assert run.best_step() == 1
    before_step(5, lambda: signal.raise_signal(signal.SIGTERM))
    run.train("train.patience=2", status=143)
    assert_best_is(run, 3, third)
    assert run.train("train.patience=2").column("eval_loss") == [5, None, 2, 2, 3]
    assert (run.folder / "adapter" / WEIGHTS).exists()


@pytest.mark.slow
def test_best_goes_back_with_a_damaged_checkpoint_and_is_kept_when_the_measure_changes(run, third):
    run.train("train.keep_best=true", "train.steps=5").train("train.keep_best=true", "train.keep_checkpoints=2")
    assert run.best_step() == 6
    (run.checkpoint(6) / "checkpoint.json").write_bytes(b"")
    (run.folder / "adapter").rename(run.folder / "moved")
    assert_best_is(run.train("train.keep_best=true", "train.steps=5"), 3, third)

    run.train("train.keep_best=true", "data.eval_path=generated:mixed", "data.allow_change=true")
    assert run.best_step() == 6
    torch.testing.assert_close(load_file(run.folder / "best.earlier-1" / WEIGHTS), third, rtol=0, atol=0)


def test_stop_at_ends_the_run_when_it_has_learnt(run, third, capsys):
    torch.testing.assert_close(run.train("train.stop_at=2").adapter(), third, rtol=0, atol=0)
    assert "meets train.stop_at=2" in capsys.readouterr().out
    assert not (run.folder / "best").exists()


def test_it_needs_held_out_rows(run):
    with pytest.raises(UserError, match=r"train\.keep_best goes by the held-out result.*data\.eval_rows"):
        run.train("train.keep_best=true", "data.eval_rows=null")
    assert not run.folder.exists()


DRAW = """
import sys
from pathlib import Path
from matplotlib.figure import Figure
from lora_bridge.recipe import load_recipe
from lora_bridge.run_dir.metrics import read_metrics
from lora_bridge.trainer.run import run_recipe

def savefig(figure, *args, real=Figure.savefig, **keys):
    steps = read_metrics(Path(recipe.output_dir))
    lines = {line.get_label(): list(line.get_ydata()) for line in figure.axes[0].lines}
    assert lines["training"] == [step["loss"] for step in steps]
    assert lines["held out: sums.csv"] == [steps[0]["initial_eval_loss/sums.csv"], steps[-1]["eval_loss/sums.csv"]]
    real(figure, *args, **keys)

Figure.savefig = savefig
for steps in (2, 3):
    recipe = load_recipe(sys.argv[2], [*sys.argv[3:], f"train.steps={steps}", "train.eval_every=9"])
    run_recipe(recipe)
    Figure.savefig = savefig.__kwdefaults__["real"]
"""


@pytest.mark.slow
def test_a_run_draws_its_curves_and_keeps_the_users_picture(recipe_file, tmp_path):
    wanted = "--no-deps matplotlib contourpy cycler fonttools kiwisolver pillow pyparsing python-dateutil six"
    run = Run(recipe_file, tmp_path, *mixture_overrides(tmp_path))
    (tmp_path / "curves.png").write_bytes(b"mine")
    environment = os.environ | python_path(installed("matplotlib", wanted, timeout=300))
    subprocess.run([sys.executable, "-c", DRAW, *run.arguments()], env=environment, check=True)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert [path.read_bytes() for path in tmp_path.glob("curves.original*")] == [b"mine"]
