"""Whole GRPO steps on tiny models, from a recipe."""

import json
from contextlib import closing, contextmanager

import pytest

from lora_bridge import save_adapter
from lora_bridge.errors import UserError
from lora_bridge.rehearsal.miniature import byte_tokenizer
from lora_bridge.trainer.building import build_engine, build_task
from lora_bridge.trainer.run import run_recipe
from tests.engines.tiny_engines import adapted
from tests.tasks.grpo.steps import MAX_NEW_TOKENS, Recorder, save_model, tiny_recipe
from tests.tiny_models import tiny_model, worst_error

REWARDS = """
def has_digit(completion):
    return any(character.isdigit() for character in completion)

def fails_for_some(completion):
    return float("nan") if len(completion) % 2 else len(completion)

def fails(completion):
    raise RuntimeError("no grader")
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("gpt_oss"), "gpt_oss")


@pytest.fixture
def rewards(tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    return tmp_path / "mine.py"


@contextmanager
def started(recipe):
    with closing(build_task(recipe)) as task:
        task.start(Recorder(build_engine(recipe, "transformers")))
        yield task


def lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def test_a_run_raises_the_reward_and_logs_every_metric(model, rewards, tmp_path):
    recipe = tiny_recipe(
        model,
        tmp_path / "run",
        data={"eval_split": "test", "eval_rows": 8},
        train={"steps": 12, "batch_size": 4, "micro_batch_size": 32, "lr": 3e-2, "eval_every": 6},
        grpo={"group_size": 8, "reward": {f"{rewards}:has_digit": 1, "format": 0.1}, "routing_replay": True},
        rollout={"max_new_tokens": 3},
    )
    assert run_recipe(recipe.model_copy(update={"engine": "transformers"})) == 0
    metrics = lines(tmp_path / "run" / "metrics.jsonl")
    names = {"loss", "reward", "kl", "entropy", "clip_fraction", "completion_length", "truncated", "reward/format"}
    assert all(names <= line.keys() for line in metrics)
    assert metrics[0]["reward"] < 0.3 < 0.7 < metrics[-1]["reward"]
    assert metrics[0]["kl"] < 1e-9 < 0.1 < metrics[-1]["kl"]
    assert max(line["logprob_gap"] for line in metrics) < 1e-4
    assert [line["step"] for line in metrics if "eval_accuracy" in line] == [6, 12]
    assert metrics[-1]["eval_accuracy"] > metrics[0]["initial_eval_accuracy"] + 0.5
    samples = lines(tmp_path / "run" / "samples.jsonl")
    assert [line["step"] for line in samples] == [step for step in range(1, 13) for _ in range(8)]


def test_a_step_depends_on_the_seed_and_its_number_alone(model, tmp_path):
    def tokens(steps, seed=0, batch_size=256):
        with started(tiny_recipe(model, tmp_path, train={"seed": seed}, rollout={"batch_size": batch_size})) as task:
            for step in steps:
                task.train_step(step, lr=0.0)
            return [sample.token_ids.tolist() for sample in task.engine.samples[-1]]

    assert tokens([1, 2]) == tokens([2], batch_size=1) != tokens([2], seed=1)


def test_the_reference_after_a_warm_start_is_that_adapter(model, tmp_path):
    save_adapter(adapted(tiny_model("gpt_oss")), tmp_path / "sft")
    recipe = tiny_recipe(model, tmp_path, lora={"init_from": str(tmp_path / "sft")}, grpo={"kl_coef": 0.1})
    with started(recipe) as task:
        start = task.engine.weights()
        first, second = (task.train_step(step, 1e-2).metrics for step in (1, 2))
        assert first["kl"] < 1e-9 < 1e-3 < second["kl"]
        assert second["logprob_gap"] < 1e-4
        assert worst_error(task.engine.weights("reference"), start) == 0 < worst_error(task.engine.values[1], start)


def test_the_reference_is_never_copied_and_has_no_gradients(model, tmp_path, monkeypatch):
    save_adapter(adapted(tiny_model("gpt_oss")), tmp_path / "sft")
    recipe = tiny_recipe(model, tmp_path, lora={"init_from": str(tmp_path / "sft")}, grpo={"kl_coef": 0.1})
    with closing(build_task(recipe)) as task:
        task.start(engine := build_engine(recipe, "transformers"))
        for method in ("weights", "load_weights"):
            monkeypatch.setattr(engine, method, lambda *_: pytest.fail("The adapter went through the host."))
        assert task.train_step(1, 1e-2).metrics["grad_norm"] > 0
    engine.forward([], adapter="reference")
    assert all(parameter.grad is None for parameter in engine.model.parameters())


def test_only_truncated_completions_are_masked(model, tmp_path):
    recipe = tiny_recipe(model, tmp_path, grpo={"group_size": 12, "mask_truncated": True})
    with started(recipe) as task:
        metrics = task.train_step(1, 1e-2).metrics
    assert 0 < metrics["truncated"] < 1
    assert metrics["tokens"] == pytest.approx(
        24 * (metrics["completion_length"] - metrics["truncated"] * MAX_NEW_TOKENS)
    )
    last_tokens = {int(sample.token_ids[-1]) for sample in task.engine.samples[0]}
    assert len(last_tokens) > 3
    assert last_tokens <= task.decoding.stop_token_ids


def test_dropout_does_not_show_as_a_gap(model, tmp_path):
    with started(tiny_recipe(model, tmp_path, lora={"dropout": 0.3})) as task:
        assert max(task.train_step(step, 1e-2).metrics["logprob_gap"] for step in (1, 2, 3)) < 1e-4


def test_answers_that_cannot_be_graded_are_shown_and_not_trained_on(model, rewards, tmp_path, capsys):
    with started(tiny_recipe(model, tmp_path, grpo={"group_size": 8, "reward": f"{rewards}:fails_for_some"})) as task:
        num_failed = task.train_step(1, 1e-2).metrics["reward_errors"]
    failed = [line for line in lines(tmp_path / "samples.jsonl") if line["error"]]
    assert 0 < num_failed == len(failed)
    assert len(task.engine.samples[0]) <= 16 - num_failed
    output = capsys.readouterr().out
    assert f"failed for {num_failed} of 16 answers of step 1" in output
    assert repr(failed[0]["completion"]) in output


def test_a_reward_that_always_fails_stops_the_step(model, rewards, tmp_path):
    with started(tiny_recipe(model, tmp_path, grpo={"reward": f"{rewards}:fails"})) as task:
        with pytest.raises(UserError, match=r"every answer of step 1.*no grader"):
            task.train_step(1, 1e-2)
        assert not task.engine.samples


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"grpo": {"updates_per_rollout": 3}}, "cannot make 3 mini-batches"),
        ({"grpo": {"updates_per_rollout": 3, "mini_batches": 2}}, "multiple of"),
        ({"rollout": {"backend": "vllm"}}, "needs rollout.url"),
        ({"rollout": {"backend": "sglang", "url": "localhost:30000"}}, "must start with http"),
        ({"rollout": {"url": "http://localhost:30000"}}, "uses no server"),
        ({"grpo": {"reward": "mth"}}, "math"),
        ({"grpo": {"routing_replay": True}}, "no routers"),
        ({"grpo": {"reward": "gsm8k"}}, "needs labels"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(tmp_path, sections, message):
    (save_model(tmp_path, "llama") / "model.safetensors").unlink()
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Hello"}\n')
    with pytest.raises(UserError, match=message):
        run_recipe(tiny_recipe(tmp_path, tmp_path / "run", data={"path": str(tmp_path / "rows.jsonl")}, **sections))


def test_sampling_stops_where_the_template_ends_a_turn(tmp_path):
    """As with a base model, whose config lists only the end of a text."""
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(save_model(tmp_path, "llama"))
    with closing(build_task(tiny_recipe(tmp_path, tmp_path))) as task:
        assert tokenizer.convert_tokens_to_ids("<|im_end|>") in task.decoding.stop_token_ids
