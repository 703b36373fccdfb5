"""Resampling, the overlong penalty, masking by gap, overlapped rollouts, and TRL's rewards in a run."""

import json
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from lora_bridge.engines.protocol import Scoring
from lora_bridge.errors import UserError
from lora_bridge.sampling import sampler
from lora_bridge.tasks.grpo.losses import overlong_penalty
from lora_bridge.trainer.building import build_engine, build_task
from lora_bridge.trainer.run import run_recipe
from tests.engines.tiny_engines import tiny_engine
from tests.rollouts.loopback_server import LoopbackServer
from tests.tasks.grpo.steps import Recorder, fixed_groups, learn, save_model, tiny_recipe
from tests.tasks.grpo.test_task import lines, started
from tests.tiny_models import tiny_model, worst_error

REWARDS = """
from pathlib import Path

def flat_unless_varied(completion, fields):
    return sum(map(ord, completion)) if fields["kind"] == "varied" else 1

def constant(completion):
    Path(__file__).with_name("graded").touch()
    return 1

def like_trl(prompts, completions, completion_ids, Question, Kind, trainer_state, **kwargs):
    assert prompts == Question and len(set(prompts)) == 1 and len(completions) == 3 and trainer_state.max_steps == 3
    return [{"score": len(ids), "step": trainer_state.global_step} for ids in completion_ids]

def fails_after_a_batch(completion, seen=[]):
    seen.append(completion)
    return {"score": 1 if len(seen) <= 12 else "none", "length": 3, "read": 10**400}

def wants_topic(completions, topic): ...
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("qwen3_moe"), "qwen3_moe")


@pytest.fixture
def recipe_with(model, tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    rows = [{"Question": f"Row {index}", "Kind": "varied" if index % 2 else "flat"} for index in range(20)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def recipe(reward, rollout=(), **grpo):
        data = {"path": str(tmp_path / "rows.jsonl"), "shuffle": False}
        grpo["reward"] = f"{tmp_path}/mine.py:{reward}"
        return tiny_recipe(model, tmp_path, data=data, train={"batch_size": 4}, grpo=grpo, rollout=dict(rollout))

    return recipe


def test_flat_groups_are_replaced_within_the_bound(recipe_with):
    def first_step(reward, rounds):
        with started(recipe_with(reward, resample_flat_groups=rounds)) as task:
            return task.train_step(1, 1e-2).metrics, sum(map(len, task.engine.samples))

    (plain, few), (resampled, many) = (first_step("flat_unless_varied", rounds) for rounds in (False, 20))
    assert (plain["flat_groups"], few, resampled["flat_groups"], many) == (0.5, 6, 0, 12)
    assert resampled["reward"] == plain["reward"]  # It describes the step's own prompts, and so is not biased.
    hopeless, _ = first_step("constant", True)
    assert (hopeless["resampled_groups"], hopeless["flat_groups"]) == (3 * 4, 1)


def test_failures_in_resampled_groups_are_reported_and_a_huge_detail_is_not_averaged(recipe_with, tmp_path):
    recipe = recipe_with("fails_after_a_batch", resample_flat_groups=1, reward_concurrency=1)
    with started(recipe) as task:
        metrics = task.train_step(1, 1e-2).metrics
    assert sum(bool(line["error"]) for line in lines(tmp_path / "samples.jsonl")) == 12
    assert [key.rpartition("/")[2] for key in metrics if key.startswith("reward/")] == ["length"]


def test_the_overlong_penalty_is_trls_and_tells_equal_rewards_apart(recipe_with):
    from trl.rewards import get_soft_overlong_punishment

    recipe = recipe_with("constant", overlong_tokens=5)
    expected = get_soft_overlong_punishment(12, 5)([[0] * length for length in range(1, 13)])
    assert [-overlong_penalty(length, recipe) for length in range(1, 13)] == pytest.approx(expected)
    with started(recipe) as task:
        metrics = task.train_step(1, 1e-2).metrics
    assert metrics["reward"] == 1
    assert metrics["grad_norm"] > 0


def test_an_episode_with_too_large_a_gap_gives_no_gradient():
    engines = [Recorder(tiny_engine("qwen3")) for _ in range(2)]
    groups = fixed_groups(engines[0])
    far = replace(groups[0][0], sampler_logprobs=groups[0][0].sampler_logprobs - 9)
    metrics = learn(engines[0], [[far, *groups[0][1:]], *groups[1:]], mask_gap_above=5)
    learn(engines[1], [[replace(far, advantage=0.0), *groups[0][1:]], *groups[1:]])
    assert worst_error(engines[0].gradients[0], engines[1].gradients[0]) < 1e-5
    assert metrics["masked_by_gap"] == pytest.approx(1 / 13)


def test_a_trl_function_gets_its_group_and_the_columns_as_they_are_spelt(recipe_with, tmp_path):
    with started(recipe_with("like_trl")) as task:
        metrics = task.train_step(2, 1e-2).metrics
    assert (metrics["reward"], metrics["reward_errors"]) == (metrics["completion_length"], 0)
    assert metrics[f"reward/{tmp_path}/mine.py:like_trl/step"] == 1
    with pytest.raises(UserError, match="takes the column 'topic'"):
        build_task(recipe_with("wants_topic"))


def test_grading_starts_while_sampling_goes_on(recipe_with, tmp_path, monkeypatch):
    prefill = sampler.run_prefills
    num_prompts = 0

    def waits_for_a_grade(policy, cache, prefills):
        nonlocal num_prompts
        num_prompts += len(prefills)
        for _ in range(6000):
            if num_prompts < 2 or (tmp_path / "graded").exists():
                return prefill(policy, cache, prefills)
            time.sleep(0.01)
        pytest.fail("The first group was not graded before the second was sampled.")

    with started(recipe_with("constant", rollout={"batch_size": 1})) as task:
        task.engine.sample([], task.decoding)  # The sampler's own check comes first.
        monkeypatch.setattr(sampler, "run_prefills", waits_for_a_grade)
        task.train_step(1, 1e-2)
    assert num_prompts == 4


def stale_recipe(model, folder, server, steps):
    rollout = {"backend": "vllm", "url": server.url, "max_staleness": 1, "max_new_tokens": 4}
    train = {"steps": steps, "lr": 3e-2, "eval_every": 2}
    recipe = tiny_recipe(model, folder, rollout=rollout, train=train, data={"eval_split": "test", "eval_rows": 2})
    return recipe.model_copy(update={"engine": "transformers"})


def test_the_next_step_is_sampled_while_this_one_trains(model, tmp_path):
    with LoopbackServer("vllm", tiny_model("qwen3_moe")) as server:
        recipe = stale_recipe(model, tmp_path, server, 4)
        with closing(build_task(recipe)) as task:
            task.connect()
            task.start(engine := build_engine(recipe, "transformers"))
            learn_from = task.learner.learn
            seen = []

            def watched(groups, lr):
                for job in task._rollouts._ahead.values():
                    job.wait()
                episode = groups[0][0]
                (now,) = engine.forward([episode.sample], Scoring(0.7))
                seen.append(
                    (server.routes.count("/v1/completions"), torch.dist(now.logprobs, episode.sampler_logprobs))
                )
                return learn_from(groups, lr)

            task.learner.learn = watched
            before = server.routes.count("/v1/completions")
            steps = [task.train_step(step, 3e-2).metrics for step in (1, 2, 3, 4)]
    assert [count - before for count, _ in seen] == [12, 18, 24, 24]
    assert [metrics["policy_version"] for metrics in steps] == [0, 0, 1, 2]
    assert [drift > 1e-2 for _, drift in seen] == [False, True, True, True]
    assert max(metrics["logprob_gap"] for metrics in steps) < 1e-4


def test_a_resumed_run_samples_the_same_versions(model, tmp_path):
    with LoopbackServer("vllm", tiny_model("qwen3_moe")) as server:
        for name, steps in (("whole", 5), ("parts", 3), ("parts", 5)):
            assert run_recipe(stale_recipe(model, tmp_path / name, server, steps)) == 0
    whole, parts = (lines(tmp_path / name / "metrics.jsonl") for name in ("whole", "parts"))
    for key in ("loss", "grad_norm", "reward", "policy_version"):
        assert [line[key] for line in whole] == [line[key] for line in parts]
    assert max(line["logprob_gap"] for line in parts) < 1e-4
