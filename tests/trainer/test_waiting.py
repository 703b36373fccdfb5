"""Slow work may outlast `parallel.timeout`, a silent rank may not, and running out of memory loses no whole step."""

import json
import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lora_bridge import UserError, coordinator
from lora_bridge.cli import main
from lora_bridge.distributed import World
from lora_bridge.engines.huggingface.optimizer import TorchOptimizer
from lora_bridge.engines.processes import explain_lost_ranks
from lora_bridge.heartbeat import Heartbeat
from lora_bridge.sampling.sampler import LocalSampler
from lora_bridge.trainer import building, session
from tests.support.ranks import Ranks
from tests.trainer.interruptions import acting_before_step
from tests.trainer.runs import assert_identical, grpo_overrides, save_model

new_ranks = Ranks(2, join=False, fresh=True)
two_ranks = Ranks(2)


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA")


def train_with_a_slow_second_rank(arguments, seconds):
    """The second rank takes `seconds` more to read its data, to load its model and to sample."""

    def slowed(owner, name, only_with=None):
        original = getattr(owner, name)

        def slow(*args, **kwargs):
            if only_with is None or only_with in kwargs:  # The sampler's self-check passes no keywords.
                time.sleep(seconds * dist.get_rank())
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, slow)

    with (
        slowed(session, "build_task"),
        slowed(building, "load_model"),
        slowed(LocalSampler, "sample", only_with="decoding"),
    ):
        return main(["train", *arguments])


@pytest.mark.slow
def test_tokenising_loading_and_a_rollout_may_each_outlast_the_timeout(run, recipe_file, uninterrupted):
    grpo = grpo_overrides(recipe_file, uninterrupted.folder / "adapter")
    arguments = run.arguments(*grpo, "train.steps=1", "parallel.timeout=10")
    assert new_ranks.run(train_with_a_slow_second_rank, arguments, 12) == [0, 0]


def train_with_a_silent_second_rank(arguments):
    with acting_before_step(3, lambda: time.sleep(12 * dist.get_rank())):
        return main(["train", *arguments])


@pytest.mark.slow
def test_a_rank_that_is_silent_in_a_step_ends_the_run_with_a_message(run, capsys):
    assert new_ranks.run(train_with_a_silent_second_rank, run.arguments("parallel.timeout=10")) == [2, 2]
    assert "took more than parallel.timeout=10 seconds" in capsys.readouterr().out
    assert run.checkpoints() == ["step-000002"]


def world_with_heartbeat(seconds=60):
    return World(dist.get_rank(), 2, heartbeat=Heartbeat(timedelta(seconds=seconds)))


@two_ranks
def test_one_ranks_error_is_raised_on_all_and_they_stay_in_step():
    world = world_with_heartbeat()
    with pytest.raises(UserError if world.is_first else ZeroDivisionError, match="division by zero") as raised:
        world.map(lambda numbers: [1 / number for number in numbers], [1, 0])
    assert ("Rank 1 failed: ZeroDivisionError" in str(raised.value)) == world.is_first
    with pytest.raises(KeyError), world.waiting():
        raise KeyError
    assert world.on_each(lambda: world.rank) == world.rank
    assert world.on_first(lambda: "first") == "first"


def wait_for_a_rank_that_ends():
    dist.init_process_group("gloo")
    world = world_with_heartbeat()
    dist.barrier()
    if not world.is_first:
        del world  # Its sockets close.
        return dist.destroy_process_group()
    with pytest.raises(UserError, match="cannot reach another one"), explain_lost_ranks(60):
        world.on_each(lambda: None)
    return None


def test_a_wait_ends_when_the_other_rank_does():
    new_ranks.run(wait_for_a_rank_that_ends)


def train_as_two_machines(run, *second_ranks_overrides):
    overrides = second_ranks_overrides if dist.get_rank() else ()
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="1"), pytest.raises(UserError) as refusal:
        session.run_training(run.recipe(*overrides), "transformers")
    return str(refusal.value)


def test_machines_with_different_files_are_refused(run, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Another", "completion": "file"}))
    save_model(tmp_path / "model", rms_norm_eps=1e-3)
    for override, expected in {
        f"data.path={tmp_path / 'rows.jsonl'}": "Rank 1 has other training data than rank 0",
        f"data.path={tmp_path / 'absent.jsonl'}": "absent.jsonl",
        f"model.path={tmp_path / 'model'}": "Rank 1 has other model weights than rank 0",
    }.items():
        assert all(expected in message for message in two_ranks.run(train_as_two_machines, run, override))


def test_out_of_memory_saves_the_last_whole_step(run, before_step, uninterrupted):
    before_step(4, run_out_of_memory)
    with pytest.raises(UserError, match=r"(?s)Out of memory.*newest checkpoint is of step 3"):
        run.train()
    assert_identical(run.train(), uninterrupted)


def test_out_of_memory_in_an_update_saves_nothing_of_it(run, before_step, uninterrupted):
    step = TorchOptimizer.step
    update_and_fail = mock.patch.object(TorchOptimizer, "step", lambda *args: run_out_of_memory(step(*args)))
    before_step(4, update_and_fail.start)
    try:
        with pytest.raises(UserError, match=r"(?s)Out of memory.*newest checkpoint is of step 2"):
            run.train()
    finally:
        update_and_fail.stop()
    assert_identical(run.train(), uninterrupted)


def run_out_of_memory_in_one_ranks_rollout(arguments, metrics):
    sample = LocalSampler.sample

    def failing(*args, **kwargs):
        is_after_a_step = metrics.exists() and metrics.read_text()
        return run_out_of_memory() if is_after_a_step and dist.get_rank() == 1 else sample(*args, **kwargs)

    with mock.patch.object(LocalSampler, "sample", failing):
        return main(["train", *arguments])


def test_out_of_memory_in_one_ranks_rollout_saves(run, recipe_file, uninterrupted):
    arguments = run.arguments(*grpo_overrides(recipe_file, uninterrupted.folder / "adapter"))
    assert new_ranks.run(run_out_of_memory_in_one_ranks_rollout, arguments, run.folder / "metrics.jsonl") == [2, 2]
    assert run.checkpoints() == ["step-000001"]


@pytest.mark.parametrize("finishes", [False, True])
def test_a_gpu_that_is_stuck_in_a_collective_is_noticed(finishes, monkeypatch):
    stream = mock.Mock(**{"record_event.return_value.query.return_value": finishes})
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: stream)
    assert coordinator._device_finishes(timedelta(0)) == finishes
