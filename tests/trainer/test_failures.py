"""Signals, full disks, overflows and errors, in one process."""

import errno
import io
import math
import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from lora_bridge.cli import main
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.errors import UserError
from lora_bridge.sampling.runner import DecodeRunner
from lora_bridge.tasks.sft.task import SftTask
from lora_bridge.trainer import signals
from tests.support.ranks import ROOT
from tests.trainer.runs import Run, assert_identical, grpo_overrides


def raising(error):
    def action(*_):
        raise error

    return action


def test_a_signal_ends_a_local_rollout_and_the_run_resumes_exactly(recipe_file, uninterrupted, tmp_path, monkeypatch):
    settings = (*grpo_overrides(recipe_file, uninterrupted.folder / "adapter"), "train.steps=2")
    run = Run(recipe_file, tmp_path / "stopped", *settings)
    late_steps = []

    def decode(runner, batch, real=DecodeRunner.decode):
        if (run.folder / "metrics.jsonl").exists():
            late_steps.append(signal.raise_signal(signal.SIGTERM))
        return real(runner, batch)

    with monkeypatch.context() as patch:
        patch.setattr(DecodeRunner, "decode", decode)
        run.train(status=143)
    assert (len(late_steps), run.column("step"), run.checkpoints()) == (1, [1], ["step-000001"])
    assert_identical(run.train(), Run(recipe_file, tmp_path / "whole", *settings).train())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_stops(run, uninterrupted, before_step, capsys, number):
    handler = signal.getsignal(number)
    before_step(3, lambda: [signal.raise_signal(number) for _ in ("from the terminal", "from a launcher")])
    run.train(status=128 + number)
    assert "Stopped. The newest checkpoint is of step 3." in capsys.readouterr().out
    assert run.column("step") == [1, 2, 3]
    assert not (run.folder / "adapter").exists()
    assert signal.getsignal(number) == handler
    assert_identical(run.train(), uninterrupted)


def test_ctrl_c_saves_although_it_has_ended_the_reader_of_the_output(run, before_step, monkeypatch):
    class BrokenPipe(io.StringIO):
        write = raising(BrokenPipeError())

    before_step(3, lambda: (signal.raise_signal(signal.SIGINT), monkeypatch.setattr(sys, "stdout", BrokenPipe())))
    assert run.train(status=130).checkpoints() == ["step-000002", "step-000003"]


def test_a_second_ctrl_c_stops_at_once(run, before_step, monkeypatch):
    monkeypatch.setattr(signals, "_ECHO_SECONDS", -1)
    before_step(3, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert main(["train", *run.arguments()]) == 130
    assert run.checkpoints() == ["step-000002"]


def test_killed_runs_resume_to_the_uninterrupted_result():
    command = [sys.executable, ROOT / "scripts" / "fault_injection.py", "--kills", "4", "--seed", "1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "4 of 4 runs resumed" in result.stdout


@pytest.mark.usefixtures("capsys")  # pytest's usual capture is a file, which the limit would stop too.
@pytest.mark.parametrize("share", [0.1, 0.99])
def test_a_disk_that_fills_in_a_save_leaves_the_earlier_checkpoint(run, uninterrupted, before_step, share):
    # The kernel refuses the write partway, as it does on a full disk.
    limits, largest = resource.getrlimit(resource.RLIMIT_FSIZE), max(map(len, uninterrupted.files().values()))
    before_step(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (int(largest * share), limits[1])))
    try:
        with pytest.raises(UserError, match=r"(?s)Cannot write .*File too large.*Earlier checkpoints are whole"):
            run.train("train.keep_checkpoints=1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run.checkpoints() == ["step-000002"]
    assert_identical(run.train(), uninterrupted)


def test_a_disk_that_is_full_for_the_metrics_is_a_clear_error(run, uninterrupted, before_step):
    metrics, aside = run.folder / "metrics.jsonl", run.folder / "aside"
    before_step(3, lambda: (metrics.rename(aside), metrics.symlink_to("/dev/full")))
    with pytest.raises(UserError, match=r"(?s)No space left on device.*Earlier checkpoints are whole"):
        run.train()
    aside.replace(metrics)
    before_step(3, lambda: Path("/dev/full").write_text("as a task writes its samples"))
    with pytest.raises(UserError, match=r"No space left on device.\nEarlier checkpoints are whole"):
        run.train()
    assert_identical(run.train(), uninterrupted)


def test_an_unwritable_folder_is_found_before_the_model_is_looked_for(run, recipe_file, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot write to output_dir .*Not a directory"):
        Run(recipe_file, tmp_path / "file" / "run").train("model.path=./missing")
    # Permission bits do not stop root, as whom CI may run.
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: raising(OSError(errno.EROFS, "Read-only"))())
    with pytest.raises(UserError, match=r"Cannot write to output_dir .*Read-only"):
        run.train("model.path=./missing")


def test_two_runs_cannot_share_a_folder(run, uninterrupted, before_step):
    def second_run():
        with pytest.raises(UserError, match=rf"Another run is using .*process {os.getpid()} on"):
            run.train()

    before_step(3, second_run)
    assert_identical(run.train(), uninterrupted)


@pytest.fixture
def poisoned_steps(monkeypatch):
    """The steps in this set get a gradient that is not a number."""
    steps, train_step, forward_backward = set(), SftTask.train_step, TransformersEngine.forward_backward

    def poisoned(engine, samples, loss):
        return forward_backward(engine, samples, lambda index, logprobs: loss(index, logprobs) * math.nan)

    def hooked(task, step, lr):
        with monkeypatch.context() as patch:
            if step in steps:
                patch.setattr(TransformersEngine, "forward_backward", poisoned)
            return train_step(task, step, lr)

    monkeypatch.setattr(SftTask, "train_step", hooked)
    return steps


def test_a_step_that_is_not_finite_is_skipped(run, recipe_file, tmp_path, poisoned_steps, capsys):
    poisoned_steps.update({2, 4, 5})
    run.train("train.steps=5", "train.max_skipped_steps=3")
    assert run.column("skipped") == [None, True, None, True, True]
    assert run.column("grad_norm")[1] is None
    assert "Step 2 is skipped" in capsys.readouterr().out
    shorter = Run(recipe_file, tmp_path / "shorter").train("train.steps=3")
    torch.testing.assert_close(run.state(), shorter.state(), rtol=0, atol=0)


def test_several_such_steps_stop_the_run_and_push_out_no_checkpoint(run, poisoned_steps):
    poisoned_steps.update({4, 5, 6, 7})
    for _ in range(2):
        with pytest.raises(UserError, match=r"not finite in steps 4 to 6.*checkpoint is of step 4"):
            run.train("train.steps=8", "train.max_skipped_steps=3")
        assert run.checkpoints() == ["step-000002", "step-000004"]
    run.train("train.steps=8", "train.max_skipped_steps=5")
    assert run.column("skipped") == [None] * 3 + [True] * 4 + [None]


def test_a_run_that_never_updates_leaves_no_adapter(run, poisoned_steps):
    poisoned_steps.update({1, 2})
    with pytest.raises(UserError, match="not finite in steps 1 to 2"):
        run.train("train.steps=2")
    assert not (run.folder / "adapter").exists()


def test_an_adapter_that_has_overflowed_is_not_saved(run):
    with pytest.raises(UserError, match=r"overflowed by step 1.*Lower train\.lr"):
        run.train("train.steps=1", "train.lr=1e40")
    assert not (run.folder / "checkpoints").exists()


def test_a_tasks_error_saves_the_last_whole_step(run, uninterrupted, before_step, monkeypatch):
    before_step(4, raising(UserError("The server is gone.")))
    with pytest.raises(UserError, match=r"The server is gone\.\nThe newest checkpoint is of step 3"):
        run.train()
    with monkeypatch.context() as patch:
        patch.setattr(SftTask, "evaluate", raising(UserError("Gone again.")))
        with pytest.raises(UserError, match=r"Gone again\.\nThe newest checkpoint is of step 5"):
            run.train("train.eval_every=5")
    assert_identical(run.train(), uninterrupted)


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60), raising(torch.OutOfMemoryError("CUDA"))])
def test_out_of_memory_names_the_settings_to_lower(run, before_step, allocate):
    before_step(1, allocate)
    with pytest.raises(UserError, match=r"Out of memory .*\n  lower train.micro_batch_size \(now 2\)\n  set train.rec"):
        run.train()


def test_other_errors_keep_their_traceback(run, before_step):
    before_step(1, lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        run.train()


def test_escape_codes_in_a_rewards_error_are_spelt_out(run, tmp_path, capfd):
    (tmp_path / "reward.py").write_text("def fail(**_):\n    raise ValueError('\\x1b[2J')\n")
    grpo = ("task=grpo", f"grpo.reward={tmp_path / 'reward.py'}:fail", "grpo.group_size=2", "rollout.max_new_tokens=2")
    assert main(["train", *run.arguments(*grpo)]) == 2
    printed = "".join(capfd.readouterr())
    assert r"\x1b[2J" in printed
    assert "\x1b" not in printed
