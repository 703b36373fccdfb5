"""A run from recipe to adapter, as a user sees it."""

import math
import os
import pty
import re
import sys
import threading

import pytest
import torch
from peft import PeftModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from lora_bridge.cli import main
from lora_bridge.data.order import batch_indices
from lora_bridge.data.sft import load_sft_data
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import TrainSection
from lora_bridge.trainer.schedule import Schedule
from tests.tiny_models import plain_logprobs
from tests.trainer.runs import Run, assert_identical


def mean_loss(model, samples):
    with torch.no_grad():
        return float(-torch.cat([plain_logprobs(model, sample) for sample in samples]).mean())


def test_the_metrics_are_those_of_stock_transformers_and_peft(run, capsys):
    overrides = ("data.eval_rows=5", "train.eval_every=4", "train.schedule=linear")
    assert main(["train", *run.arguments(*overrides)]) == 0
    recipe, lines, printed = run.recipe(*overrides), run.lines(), capsys.readouterr().out
    data = load_sft_data(recipe.data, AutoTokenizer.from_pretrained(recipe.model.path))
    batches = [[data.train[i] for i in batch_indices(len(data.train), 3, s, seed=0, shuffle=True)] for s in range(1, 7)]

    files = set(os.listdir(run.folder)) - {"curves.png"}
    assert files == {".lock", "adapter", "checkpoints", "metrics.jsonl", "recipe.yaml"}
    assert run.column("step") == [1, 2, 3, 4, 5, 6]
    assert run.column("tokens") == [sum(sample.num_supervised for sample in batch) for batch in batches]
    assert run.column("lr") == pytest.approx([0.005, 0.01, 0.01, 0.0075, 0.005, 0.0025])
    assert all(line["grad_norm"] > 0 and line["step_seconds"] > 0 for line in lines)
    assert [line["step"] for line in lines if "eval_loss" in line] == [4, 6]

    base = AutoModelForCausalLM.from_pretrained(recipe.model.path)
    assert lines[0]["loss"] == pytest.approx(mean_loss(base, batches[0]), rel=1e-5)
    assert lines[0]["initial_eval_loss"] == pytest.approx(mean_loss(base, data.eval), rel=1e-5)
    trained = PeftModel.from_pretrained(base, run.folder / "adapter")
    assert lines[-1]["eval_loss"] == pytest.approx(mean_loss(trained, data.eval), rel=1e-5)
    assert lines[-1]["eval_loss"] < lines[0]["initial_eval_loss"]

    assert re.findall(r"^step (\d)/6  loss [\d.]+ .* tokens/s .* left$", printed, re.M) == list("123456")
    assert "parameters train" in printed
    assert "\x1b" not in printed


def test_the_saved_recipe_reruns_as_it_is(uninterrupted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved, files = uninterrupted.folder / "recipe.yaml", uninterrupted.files()
    assert main(["train", "--recipe", str(saved)]) == 0
    assert uninterrupted.files() == files
    assert_identical(Run(saved, tmp_path / "again").train(), uninterrupted)


def test_grpo_keys_under_sft_get_a_warning(run, capsys):
    assert main(["train", *run.arguments("grpo.group_size=3"), "--show"]) == 0
    assert "task=sft ignores grpo.group_size" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1, 1]),
        ({"warmup_steps": 0.3}, [1 / 2, 1, 1, 1]),
        ({"warmup_steps": 8}, [1 / 8, 2 / 8, 3 / 8, 4 / 8]),
        ({"warmup_steps": 4, "schedule": "cosine"}, [1 / 4, 2 / 4, 3 / 4, 1]),
        ({"schedule": "linear", "min_lr": 0.2}, [1, 0.8, 0.6, 0.4]),
        ({"schedule": "linear", "min_lr": 2}, [1, 1, 1, 1]),
        ({"schedule": "cosine"}, [1, 0.5 + math.sqrt(2) / 4, 0.5, 0.5 - math.sqrt(2) / 4]),
        ({"schedule": "cosine", "warmup_steps": 2, "min_lr": 0.5}, [0.5, 1, 1, 0.75]),
    ],
)
def test_schedules(settings, rates):
    schedule = Schedule(TrainSection(steps=4, lr=1, **settings), rows_per_epoch=10)
    assert [schedule.learning_rate(step) for step in range(1, 5)] == pytest.approx(rates)


def test_tensorboard_shows_each_step_once_after_a_resume(run, before_step):
    before_step(4, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.train("log.tensorboard=true")
    run.train("log.tensorboard=true")
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == run.column("step")
    assert [event.value for event in events] == pytest.approx(run.column("loss"))


def test_a_missing_tracker_is_named_before_anything_is_written(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        run.train("log.wandb_project=mine")
    assert not run.folder.exists()


def test_a_terminal_gets_a_bar(run, monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    screen, device = pty.openpty()
    received = bytearray()

    def read():
        while b"The adapter is in" not in received:
            received.extend(os.read(screen, 4096))

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    with open(device, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        run.train("train.steps=3")
        reader.join(60)
    os.close(screen)
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", received.decode())
    assert re.search(rf"━ 3/3 loss {run.column('loss')[-1]:.4f}  epoch 0.04  [\d,]+ tokens/s  0:00:00 left", shown)
    assert "step 1/3" not in shown
