"""GRPO with rollouts from a server on the loopback interface."""

import json
import os
import re
import signal
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from lora_bridge import progress
from lora_bridge.errors import UserError
from lora_bridge.recipe import load_recipe
from lora_bridge.rollouts import liveness
from lora_bridge.tasks.grpo.task import GrpoTask
from lora_bridge.trainer.building import build_engine, build_task
from lora_bridge.trainer.evaluation import evaluate_adapter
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


def test_eval_leaves_the_adapter_of_a_run_that_is_still_training(server, recipe_for, tmp_path):
    with started(recipe_for(server)) as task:
        task.train_step(1, lr=1e-2)
        loaded = list(server.loaded)
        assert "eval_reward" in evaluate_adapter(recipe_for(server), "transformers", None, with_base=True)["base"]
        assert list(server.loaded) == loaded
        assert [path.name for path in (tmp_path / "run" / "rollout_adapters").iterdir()] == loaded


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


def stopped_at(token, reason="stop"):
    choice = {"token_ids": [token], "logprobs": {"token_logprobs": [-1.0]}, "finish_reason": reason}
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
        (stopped_at(17, "length"), 1, "after 1 tokens, short of rollout.max_new_tokens=5.*--max-model-len"),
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


def test_sglangs_admin_key_is_checked_at_the_start_and_loads_the_adapter(recipe_for, monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", KEY)
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY", raising=False)
    with LoopbackServer("sglang", tiny_model("qwen3_moe"), key=KEY, admin_key="for-admins") as server:
        with (
            closing(build_task(recipe_for(server))) as task,
            pytest.raises(UserError, match="Set SGLANG_ADMIN_API_KEY"),
        ):
            task.connect()
        monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "for-admins")
        server.faults = {"/generate": [lambda _: (400, f"{KEY} for-admins")]}
        with started(recipe_for(server, batch_size=1)) as task:
            task.connect()
            with pytest.raises(UserError, match=r"/generate with 400: \*\*\* \*\*\*"):
                task.train_step(1, lr=1e-2)
        assert server.models
        assert not server.loaded


def test_the_adapter_of_a_killed_start_is_removed_by_the_next(server, recipe_for, tmp_path):
    with started(recipe_for(server)) as killed, started(recipe_for(server)) as again:
        killed.train_step(1, lr=1e-2)
        assert server.loaded
        again.connect()
        assert not server.loaded
        assert not any((tmp_path / "run" / "rollout_adapters").iterdir())


@pytest.fixture
def unanswered():
    """Returns a fault that does something, and then leaves its request open for as long as the test runs."""
    ended = threading.Event()
    yield lambda action: lambda _: (action(), ended.wait())
    ended.set()


def fault_in_step(monkeypatch, chosen_step, server, route, fault):
    def train_step(task, step, lr, real=GrpoTask.train_step):
        if step == chosen_step:
            server.faults = {route: [fault]}
        return real(task, step, lr)

    monkeypatch.setattr(GrpoTask, "train_step", train_step)


def logged(recipe):
    return [json.loads(line) for line in Path(recipe.output_dir, "metrics.jsonl").read_text().splitlines()]


def send_sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def test_a_server_that_dies_with_requests_open_ends_the_run_with_a_checkpoint(
    server, recipe_for, unanswered, monkeypatch
):
    monkeypatch.setattr(liveness, "_SECONDS_BETWEEN_PROBES", 0.05)
    with monkeypatch.context() as patch:
        fault_in_step(patch, 3, server, "/v1/completions", unanswered(server.server_close))
        with pytest.raises(UserError, match=r"(?s)did not answer.*stopped listening.*checkpoint is of step 2"):
            run_recipe(recipe_for(server, batch_size=1, retries=0))
    with LoopbackServer("vllm", tiny_model("qwen3_moe")) as restarted:
        assert run_recipe(recipe_for(restarted)) == 0
    assert run_recipe(recipe_for(restarted)) == 0  # a finished run needs no server
    metrics = logged(recipe_for(server))
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert metrics[-1]["logprob_gap"] < 1e-4 < metrics[-1]["kl"]


@pytest.mark.parametrize("route", ["/v1/completions", pytest.param("/v1/load_lora_adapter", marks=pytest.mark.slow)])
def test_a_signal_ends_the_wait_for_a_server_and_saves(route, server, recipe_for, unanswered, monkeypatch, capsys):
    recipe = recipe_for(server)
    fault_in_step(monkeypatch, 2, server, route, unanswered(send_sigterm))
    assert run_recipe(recipe) == 128 + signal.SIGTERM
    assert "Stopped. The newest checkpoint is of step 1." in capsys.readouterr().out
    assert [line["step"] for line in logged(recipe)] == [1]
    assert not server.loaded
    assert not Path(recipe.output_dir, "rollout_adapters").exists()


@pytest.mark.slow
def test_a_signal_in_the_last_evaluation_loses_no_step(server, recipe_for, unanswered, monkeypatch, capsys):
    def evaluate(task, real=GrpoTask.evaluate):
        if task.engine.optimizer_state().num_updates:
            server.faults = {"/v1/completions": [unanswered(send_sigterm)]}
        return real(task)

    monkeypatch.setattr(GrpoTask, "evaluate", evaluate)
    recipe = recipe_for(server)
    assert run_recipe(recipe) == 0
    assert "evaluation after step 3 is left out" in capsys.readouterr().out
    assert [line["step"] for line in logged(recipe)] == [1, 2, 3]


def test_several_servers_share_the_rollout_and_a_restarted_one_gets_the_adapter_again(server, recipe_for, capsys):
    with started(recipe_for(server)) as task:
        alone = [task.train_step(step, lr=3e-2).metrics for step in (1, 2)]
    server.routes.clear()
    with LoopbackServer("vllm", tiny_model("qwen3_moe")) as second:
        with started(recipe_for(server, url=[server.url, second.url])) as task:
            shared = [task.train_step(1, lr=3e-2).metrics]
            assert [each.routes.count("/v1/completions") for each in (server, second)] == [3, 3]
            second.faults = {"/v1/load_lora_adapter": [forget(second)]}
            shared.append(task.train_step(2, lr=3e-2).metrics)
            assert [each.routes.count("/v1/load_lora_adapter") for each in (server, second)] == [2, 3]
            assert server.routes.count("/v1/completions") == 6
        assert server.loaded == second.loaded == set()
    assert capsys.readouterr().out.count(f"{second.url} no longer has the adapter") == 1
    for name in ("reward", "loss", "kl", "logprob_gap"):
        assert [step[name] for step in shared] == [step[name] for step in alone]


@pytest.mark.parametrize(
    "text", ["http://a:1,http://[::1]:2", "[http://a:1, http://[::1]:2]", '["http://a:1", "http://[::1]:2"]']
)
def test_several_addresses_can_be_given_on_the_command_line(text):
    assert load_recipe("smollm2-grpo-cpu", [f"rollout.url={text}"]).rollout.urls == ["http://a:1", "http://[::1]:2"]


def test_a_server_that_is_listed_twice_is_refused(server, recipe_for):
    with pytest.raises(UserError, match="twice"):
        build_task(recipe_for(server, url=[server.url, f"{server.url}/v1"]))


def test_each_servers_context_must_hold_the_longest_prompt_and_its_completion(server, recipe_for):
    with (
        LoopbackServer("vllm", server.base) as second,
        closing(build_task(recipe_for(server, url=[server.url, second.url]))) as task,
    ):
        needed = max(len(prompt.token_ids) for rows in (task.data.train, task.data.eval) for prompt in rows) + 5
        second.context_length = needed
        task.connect()
        second.context_length = needed - 1
        with pytest.raises(UserError, match=f"{second.url} has a context of {needed - 1} .* --max-model-len {needed},"):
            task.connect()


@pytest.mark.parametrize(
    ("is_raw", "temperature", "warns"), [(True, 0.95, True), (True, 1, False), (False, 0.5, False)]
)
def test_log_probabilities_that_ignore_the_temperature_are_noticed_at_the_start(
    is_raw, temperature, warns, server, recipe_for, capsys
):
    server.raw_logprobs = is_raw
    with closing(build_task(recipe_for(server, temperature=temperature))) as task:
        task.connect()
    assert ("Start it with --logprobs-mode processed_logprobs" in capsys.readouterr().out) == warns


def test_too_high_a_rank_is_not_retried_and_names_a_command_that_takes_it(server, recipe_for):
    server.faults = {"/v1/load_lora_adapter": [lambda _: server.loaded.clear() or (500, "rank is too high")]}
    with started(recipe_for(server)) as task, pytest.raises(UserError, match=r"(?s)too high.*--max-lora-rank 8 "):
        task.train_step(1, lr=1e-2)
    assert server.routes.count("/v1/load_lora_adapter") == 1
