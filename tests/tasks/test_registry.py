"""A task is known only through the registry."""

import re
from dataclasses import replace
from typing import get_args

import pytest

from lora_bridge import progress
from lora_bridge.errors import UserError
from lora_bridge.models.sites import AdapterInit
from lora_bridge.recipe.schema import Recipe
from lora_bridge.tasks import TASKS
from lora_bridge.tasks.protocol import StepResult
from lora_bridge.tasks.sft.task import SftTask
from tests.support.ranks import ROOT
from tests.tiny_models import ragged_samples
from tests.trainer.runs import Run, save_recipe


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("LORA_BRIDGE_CACHE", str(tmp_path / "cache"))
    return Run(save_recipe(tmp_path), tmp_path / "run")


def test_the_schema_names_the_registered_tasks():
    assert set(get_args(Recipe.model_fields["task"].annotation)) == set(TASKS)


def test_no_code_branches_on_the_task():
    branch = re.compile(r"\btask\s*(==|!=|in\b|not in\b)\s*[\"'({\[]|isinstance\(task\b")
    sources = (ROOT / "lora_bridge").rglob("*.py")
    assert [path.name for path in sources if branch.search(path.read_text(encoding="utf-8"))] == []


class LaggingTask(SftTask):
    """Keeps the adapter of one step earlier under another name, and reports the gap between the two."""

    saved_adapters = ("previous",)

    def start(self, engine):
        self.engine = engine
        engine.add_adapter("previous", AdapterInit.from_weights(engine.weights()))

    def train_step(self, step, lr):
        samples = ragged_samples(2, seed=step)
        previous = self.engine.forward(samples, adapter="previous")
        self.engine.load_weights(self.engine.weights(), "previous")
        result = self.engine.forward_backward(
            samples, lambda index, logprobs: (-logprobs.sum(), {"gap": (logprobs - previous[index].logprobs).sum()})
        )
        return StepResult({"loss": result.loss, "grad_norm": self.engine.optim_step(lr), **result.metrics}, 1)


def test_a_registered_task_gets_its_checks_and_resumes_with_its_own_adapters(run, monkeypatch):
    def check(recipe):
        if recipe.train.steps > 4:
            raise UserError("Too long for this task.")

    monkeypatch.setitem(TASKS, "sft", replace(TASKS["sft"], build=LaggingTask, check=check))
    with pytest.raises(UserError, match="Too long"):
        run.train()
    whole = Run(run.recipe_file, run.folder.with_name("whole")).train("train.steps=4")
    assert run.train("train.steps=2").train("train.steps=4").column("gap") == whole.column("gap")
    assert whole.column("gap")[2] != 0


def test_sfts_held_out_loss_shows_progress(run, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    run.train("train.steps=1", "train.micro_batch_size=1", "data.eval_rows=20")
    assert re.findall(r"Held-out loss: (\d+)/20 rows .* tokens/s", capsys.readouterr().out) == ["16", "20"] * 2
