"""GRPO with rollouts from a server on the loopback interface."""

import json
import re
from contextlib import closing, contextmanager

import pytest

from lora_bridge import progress
from lora_bridge.errors import UserError
from lora_bridge.tasks.grpo.task import GrpoTask
from lora_bridge.trainer.building import build_engine, build_task
from lora_bridge.trainer.run import run_recipe
from tests.rollouts.loopback_server import LoopbackServer, late
from tests.tasks.grpo.steps import save_model, tiny_recipe
from tests.tiny_models import tiny_model

KEY = "a-key-that-no-log-may-hold"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: save_model(tmp_path_factory.mktemp(family), family) for family in ("gpt_oss", "qwen3_moe")}


@pytest.fixture
def server():
    with LoopbackServer("vllm", tiny_model("qwen3_moe")) as server:
        yield server


@pytest.fixture
def recipe_for(models, tmp_path):
    def recipe_for(server, **rollout):
        rollout = {"backend": server.backend, "url": server.url, "max_new_tokens": 5, "retries": 1} | rollout
        data = {"eval_split": "test", "eval_rows": 2}
        recipe = tiny_recipe(models[server.base.config.model_type], tmp_path / "run", data=data, rollout=rollout)
        return recipe.model_copy(update={"engine": "transformers"})

    return recipe_for


@contextmanager
def started(recipe):
    with closing(build_task(recipe)) as task:
        task.start(build_engine(recipe, "transformers"))
        yield task


@pytest.mark.parametrize(("backend", "family"), [("vllm", "qwen3_moe"), ("sglang", "qwen3_moe"), ("sglang", "gpt_oss")])
def test_the_server_runs_the_trainers_policy_after_every_update(
    backend, family, recipe_for, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv(f"{backend.upper()}_API_KEY", KEY)
    with LoopbackServer(backend, tiny_model(family), key=KEY) as server:
        with started(recipe_for(server, batch_size=4)) as task:
            for step in (1, 2, 3, 4):
                metrics = task.train_step(step, lr=3e-2).metrics
                assert metrics["logprob_gap"] < 1e-4
                assert [path.name for path in (tmp_path / "run" / "rollout_adapters").iterdir()] == list(server.loaded)
            assert metrics["kl"] > 0.01
            assert len(server.models) == 4
            assert 1 < server.most_active <= 4
            assert "eval_accuracy" in task.evaluate()
        assert not server.loaded
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["samples.jsonl"]
    output = "".join(capsys.readouterr())
    assert KEY not in output
    assert "warning" not in output


def test_a_server_that_ignores_the_adapter_is_noticed(server, recipe_for, capsys):
    server.ignores_adapters = True
    with started(recipe_for(server)) as task:
        task.train_step(1, lr=3e-2)
        assert "another policy" not in capsys.readouterr().out
        task.train_step(2, lr=3e-2)
        assert "another policy" in capsys.readouterr().out


def test_a_long_rollout_shows_its_progress(server, recipe_for, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    with started(recipe_for(server)) as task:
        task.train_step(1, lr=1e-2)
    counts = re.findall(r"Sampling: (\d)/6 answers .* tokens/s", capsys.readouterr().out)
    assert counts == list("123456")


def test_passing_faults_are_retried(server, recipe_for):
    server.faults = {"/v1/load_lora_adapter": [lambda _: (503, "reply lost")], "/v1/completions": [lambda _: (429, "")]}
    with started(recipe_for(server, url=f"{server.url}/v1/")) as task:
        assert task.train_step(1, lr=1e-2).metrics["logprob_gap"] < 1e-4
    assert (server.routes.count("/v1/load_lora_adapter"), server.routes.count("/v1/completions")) == (2, 7)


def without(field, value=None):
    return lambda reply: (200, {"choices": [reply[1]["choices"][0] | {field: value}]})


def stopped_at(token):
    choice = {"token_ids": [token], "logprobs": {"token_logprobs": [-1.0]}, "finish_reason": "stop"}
    return lambda _: (200, {"choices": [choice]})


@pytest.mark.parametrize(
    ("fault", "tries", "message"),
    [
        (lambda _: (500, f"header was Bearer {KEY}"), 2, r"500: header was Bearer \*\*\*"),
        (lambda _: (400, "prompt too long"), 1, "400: prompt too long"),
        (lambda _: (200, "<html>"), 1, "not answer with JSON"),
        (without("token_ids"), 1, "token ids"),
        (without("logprobs", {"token_logprobs": []}), 1, "log-probabilities"),
        (without("finish_reason", "abort"), 1, "finished completion"),
        (stopped_at(17), 1, "token 17, which is not a stop token"),
    ],
)
def test_a_bad_reply_is_an_error_and_is_not_trained_on(fault, tries, message, server, recipe_for, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    server.faults = {"/v1/completions": [fault] * tries}
    with started(recipe_for(server, batch_size=1)) as task:
        with pytest.raises(UserError, match=message):
            task.train_step(1, lr=1e-2)
        assert task.engine.optimizer_state().num_updates == 0


def forget(server):
    def fault(reply):
        server.loaded.clear()
        return reply

    return fault


def test_an_adapter_that_the_server_forgets_is_loaded_again_once(server, recipe_for, capsys):
    server.faults = {"/v1/load_lora_adapter": [forget(server)]}
    with started(recipe_for(server, batch_size=1)) as task:
        assert task.train_step(1, lr=1e-2).metrics["logprob_gap"] < 1e-4
        assert "no longer has the adapter" in capsys.readouterr().out
        server.faults = {"/v1/load_lora_adapter": [forget(server)] * 2}
        with pytest.raises(UserError, match=r"no longer has the adapter .* load balancer"):
            task.train_step(2, lr=1e-2)
    assert "could not be unloaded" not in capsys.readouterr().out


def test_a_failed_unload_is_reported(server, recipe_for, capsys):
    with started(recipe_for(server)) as task:
        task.train_step(1, lr=1e-2)
        (name,) = server.loaded
        server.faults = {"/v1/unload_lora_adapter": [lambda _: server.loaded.add(name) or (400, "in use")]}
        task.train_step(2, lr=1e-2)
    assert re.search(f"{name} could not be unloaded.*400: in use", capsys.readouterr().out)


def test_a_silent_server_times_out(server, recipe_for):
    server.faults = {"/v1/models": [late, late]}
    with pytest.raises(UserError, match=r"tries: 2.*raise rollout.timeout"):
        run_recipe(recipe_for(server, timeout=0.1))


def test_a_missing_key_and_missing_lora_routes_are_named(server, recipe_for, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with started(recipe_for(server, backend="sglang")) as task, pytest.raises(UserError, match="--enable-lora"):
        task.train_step(1, lr=1e-2)
    server.key = KEY
    with pytest.raises(UserError, match="Set VLLM_API_KEY"):
        run_recipe(recipe_for(server))


def test_the_adapter_of_a_killed_start_is_removed_by_the_next(server, recipe_for, tmp_path):
    with started(recipe_for(server)) as killed, started(recipe_for(server)) as again:
        killed.train_step(1, lr=1e-2)
        assert server.loaded
        again.connect()
        assert not server.loaded
        assert not any((tmp_path / "run" / "rollout_adapters").iterdir())


def test_a_dead_server_ends_the_run_with_a_checkpoint(server, recipe_for, tmp_path, monkeypatch):
    def train_step(task, step, lr, real=GrpoTask.train_step):
        if step == 3:
            server.server_close()
        return real(task, step, lr)

    with monkeypatch.context() as patch:
        patch.setattr(GrpoTask, "train_step", train_step)
        with pytest.raises(UserError, match=r"(?s)did not answer.*checkpoint is of step 2"):
            run_recipe(recipe_for(server))
    with LoopbackServer("vllm", tiny_model("qwen3_moe")) as restarted:
        assert run_recipe(recipe_for(restarted)) == 0
    assert run_recipe(recipe_for(restarted)) == 0  # a finished run needs no server
    metrics = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert metrics[-1]["logprob_gap"] < 1e-4 < metrics[-1]["kl"]
