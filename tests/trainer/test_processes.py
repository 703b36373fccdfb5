"""What only several processes can show of a run, on the transformers engine."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

import lora_bridge
from lora_bridge import UserError, distributed
from lora_bridge import coordinator as coordination
from lora_bridge.trainer.session import run_training
from tests.support.ranks import ROOT, Ranks
from tests.trainer.interruptions import acting_before_step
from tests.trainer.runs import Run, assert_close, assert_identical

two_ranks = Ranks(2)


def train_on_this_rank(run, *overrides):
    """Only the first rank can see output_dir, as on machines that share no disk."""
    elsewhere = [] if dist.get_rank() == 0 else [f"output_dir={run.folder.with_name('elsewhere')}"]
    return run_training(run.recipe(*elsewhere, *overrides), "transformers")


def train_with_interruptions(run):
    def signal_the_second_rank():
        if dist.get_rank() == 1:
            signal.raise_signal(signal.SIGINT)

    def fail():
        raise UserError("The server is gone.")

    with acting_before_step(3, signal_the_second_rank):
        assert train_on_this_rank(run) == 130
    with acting_before_step(6, fail), pytest.raises(UserError, match="newest checkpoint is of step 5"):
        train_on_this_rank(run)
    with pytest.raises(UserError, match=r"lora\.rank: was 3"):
        train_on_this_rank(run, "lora.rank=2")
    assert train_on_this_rank(run) == 0


def test_two_processes_give_the_metrics_of_one_and_only_the_first_prints_and_writes(run, uninterrupted, capsys):
    capsys.readouterr()
    assert two_ranks.run(train_on_this_rank, run) == [0, 0]
    assert_close(run, uninterrupted)
    printed = capsys.readouterr().out
    assert printed.count("step 6/6  loss") == printed.count("The adapter is in") == 1
    assert not run.folder.with_name("elsewhere").exists()


def test_a_signal_to_one_rank_or_an_error_on_all_loses_nothing(run, recipe_file, tmp_path):
    whole = Run(recipe_file, tmp_path / "whole")
    assert two_ranks.run(train_on_this_rank, whole) == [0, 0]
    two_ranks.run(train_with_interruptions, run)
    assert_identical(run, whole)
    assert not run.folder.with_name("elsewhere").exists()


@two_ranks
def test_a_full_disk_on_the_first_rank_stops_both(run):
    def fill_disk():
        if dist.get_rank() == 0:
            (run.folder / "metrics.jsonl").symlink_to("/dev/full")

    with acting_before_step(1, fill_disk), pytest.raises(UserError, match="No space left"):
        train_on_this_rank(run)


@pytest.mark.parametrize("failing_rank", [0, 1])
@two_ranks
def test_a_rank_that_fails_alone_gives_up_waiting_for_the_other(failing_rank):
    with (
        mock.patch.object(coordination, "_FAILURE_TIMEOUT", timedelta(seconds=3)),
        closing(coordination.Coordinator(distributed.World.current())) as coordinator,
    ):
        if dist.get_rank() == failing_rank:
            assert not coordinator.all_failed()
        dist.barrier()


@pytest.mark.slow
def test_sigterm_to_torchrun_saves_and_one_process_continues(run, uninterrupted, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--shutdown-timeout=300"]
    command += ["-m", "tests.trainer.under_torchrun", tmp_path, *run.arguments()]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, cwd=ROOT, env=environment) as torchrun:
        try:
            torchrun.wait(timeout=600)
        finally:
            torchrun.terminate()
    assert [path.read_text() for path in tmp_path.glob("status-*")] == ["143", "143"]
    assert run.checkpoints() == ["step-000002", "step-000003"]
    assert_close(run.train(), uninterrupted)


def train_after_a_refusal(run):
    overrides = {"output_dir": run.folder, "train.steps": 2}
    lora_bridge.train(run.recipe_file, overrides)
    with pytest.raises(UserError, match=r"lora\.rank: was 3"):
        lora_bridge.train(run.recipe_file, overrides | {"lora.rank": 2})
    return len(lora_bridge.train(run.recipe_file, overrides | {"train.steps": 3}).metrics)


def test_every_rank_of_a_sweep_sees_a_refusal_and_stays_in_step(run):
    assert Ranks(2, timeout=90).run(train_after_a_refusal, run) == [3, 3]
