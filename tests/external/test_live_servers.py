"""GRPO trains against vLLM's and SGLang's own servers, started on the CPU with the commands that lora_bridge prints."""

import itertools
import json
import secrets
import shutil
import signal
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import Popen
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from lora_bridge import LoraSpec, inject
from lora_bridge.cli import main
from lora_bridge.data.sample import Sample
from lora_bridge.distributed import ALONE
from lora_bridge.errors import UserError
from lora_bridge.formats.export import export_adapter
from lora_bridge.rehearsal.miniature import byte_tokenizer
from lora_bridge.rollouts.connection import Connection
from lora_bridge.rollouts.replica import Replica
from lora_bridge.rollouts.server_apis import SERVER_APIS
from lora_bridge.run_dir.metrics import read_metrics
from lora_bridge.sampling.protocol import Decoding
from lora_bridge.tasks import servers
from lora_bridge.tasks.distill.teachers import open_teacher
from lora_bridge.trainer.building import build_task
from lora_bridge.trainer.run import run_recipe
from tests.external.live.process import CONTEXT_LENGTH, live_server, printed_command, save_servable_model, unused_url
from tests.tasks.grpo.steps import tiny_recipe
from tests.tasks.grpo.turns import talking_recipe, teach_to_talk
from tests.tiny_models import plain_logprobs, randomise_b

TOLERANCE = 1e-5
GROUP_SIZE = 3
# vLLM takes each of these from the model, unless the request names it.
SKEWED_SAMPLING = {"do_sample": True, "temperature": 0.2, "top_k": 3, "top_p": 0.5, "min_p": 0.3}
SKEWED_SAMPLING |= {"repetition_penalty": 1.5, "presence_penalty": 1.5, "frequency_penalty": 1.5}
VLLM = SERVER_APIS["vllm"]
# After SIGTERM vLLM leaves its open requests unanswered. SGLang would finish them.
STOP_SIGNALS = {"vllm": signal.SIGTERM, "sglang": signal.SIGKILL}


@dataclass
class Served:
    """A tiny model on a server. `adapter` is the folder of an adapter for it, whose B is not zero."""

    backend: str
    model: Path
    url: str
    adapter: Path | None = None
    process: Popen | None = None


def served_recipe(served, output_dir, *, steps=4, init_from=None, **rollout):
    """Returns a recipe with few and short completions, since each forward pass of the server takes seconds."""
    recipe = tiny_recipe(
        served.model,
        output_dir,
        lora={"init_from": init_from and str(init_from)},
        train={"steps": steps, "batch_size": 1, "lr": 3e-2},
        grpo={"group_size": GROUP_SIZE},
        rollout={"backend": served.backend, "url": served.url, "max_new_tokens": 3} | rollout,
    )
    return recipe.model_copy(update={"engine": "transformers"})


def save_random_adapter(model_folder, folder, rank):
    """Saves an adapter on attention and experts whose B is not zero, and returns the model with it."""
    model = inject(AutoModelForCausalLM.from_pretrained(model_folder), LoraSpec(rank=rank, alpha=2 * rank))
    export_adapter(randomise_b(model), folder, config=model.config, base_model=str(model_folder))
    return model


def logprob_gaps(output_dir):
    return [step["logprob_gap"] for step in read_metrics(output_dir)]


def connection_to(served):
    api = SERVER_APIS[served.backend]
    return Connection(served.url, api.key_variable, timeout=600, retries=0, admin_key_variable=api.admin_key_variable)


@pytest.fixture(scope="module", params=["vllm-gpt_oss", "vllm-qwen3_moe", "sglang-qwen3_moe"])
def served(request, tmp_path_factory):
    backend, family = request.param.split("-")
    folder = tmp_path_factory.mktemp(request.param)
    model = save_servable_model(folder / "model", family, **SKEWED_SAMPLING)
    served = Served(backend, model, unused_url(), folder / "adapter")
    save_random_adapter(model, served.adapter, rank=3)
    command = printed_command(served_recipe(served, folder / "refused"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_ADMIN_API_KEY", secrets.token_hex())
        with live_server(backend, command, served.url, folder / "server.log") as served.process:
            yield served


def test_too_short_a_context_is_refused_at_the_start(served, tmp_path):
    with pytest.raises(UserError, match=f"has a context of {CONTEXT_LENGTH} tokens"):
        run_recipe(served_recipe(served, tmp_path, max_new_tokens=CONTEXT_LENGTH))


def test_control_experts_with_gate_and_up_swapped_show_a_gap(served, tmp_path, monkeypatch):
    def swapped(factors):
        if factors.projection.leaf != "gate_up_proj":
            return factors
        return replace(factors, b=factors.b.flip(-2))  # In either row order, gate's rows land on up's.

    def export_swapped(weights, *args, **options):
        export_adapter({name: swapped(factors) for name, factors in weights.items()}, *args, **options)

    monkeypatch.setattr(servers, "export_adapter", export_swapped)
    run_recipe(served_recipe(served, tmp_path, steps=1, init_from=served.adapter, temperature=1))
    assert logprob_gaps(tmp_path)[0] > 100 * TOLERANCE


def test_episodes_with_tools_under_the_real_template_one_step_ahead(served, tmp_path):
    """The server sees only token ids, so the trainer's copy of the model can have another tokenizer."""
    family = json.loads((served.model / "config.json").read_text())["model_type"]
    recipe = talking_recipe(
        teach_to_talk(shutil.copytree(served.model, tmp_path / "model"), family),
        tmp_path / "run",
        lora={"init_from": str(served.adapter)},
        data={"max_length": 24, "too_long": "truncate"},
        train={"steps": 2, "batch_size": 1, "lr": 3e-2},
        grpo={"group_size": 8},
        rollout={
            "backend": served.backend,
            "url": served.url,
            "max_staleness": 1,
            "max_turns": 2,
            "max_new_tokens": 3,
            "max_episode_tokens": 200,
        },
    )
    run_recipe(recipe.model_copy(update={"engine": "transformers"}))
    steps = read_metrics(tmp_path / "run")
    assert max(logprob_gaps(tmp_path / "run")) < TOLERANCE
    assert sum(step["tool_calls"] for step in steps) > 0
    assert all(step["turns"] > 1 for step in steps)


def test_a_served_teacher_scores_as_the_same_model_does_here(served, tmp_path, capsys):
    """The two samples share a prompt, whose scores a prefix cache must not spoil."""
    recipe = tiny_recipe(served.model, tmp_path, distill={"teacher": served.url, "teacher_backend": served.backend})
    teacher = open_teacher(recipe, SimpleNamespace(tokenizer=byte_tokenizer(), world=ALONE))
    teacher.connect(longest=40)
    assert "cannot be checked" not in capsys.readouterr().out
    samples = [Sample(np.r_[3:38, answer], np.arange(35 + len(answer)) >= 35) for answer in ([9, 258, 1], [7])]
    model = AutoModelForCausalLM.from_pretrained(served.model)
    for sample, scores in zip(samples, teacher.score(samples), strict=True):
        torch.testing.assert_close(scores, plain_logprobs(model, sample), atol=TOLERANCE, rtol=0)


def test_the_server_runs_the_trainers_policy_until_it_is_stopped(served, tmp_path, monkeypatch, capsys):
    """The server loses the adapter in step 3, and is stopped in step 4. So this must be the last test to use it."""
    numbers = itertools.count()

    def generate(replica, adapter, *args, real=Replica.generate):
        number = next(numbers)
        if number == 3 * GROUP_SIZE - 1:
            route = SERVER_APIS[served.backend].unload_route
            connection_to(served).request(route, {"lora_name": adapter.name}, as_admin=True)
        if number == 4 * GROUP_SIZE - 1:
            served.process.send_signal(STOP_SIGNALS[served.backend])
        return real(replica, adapter, *args)

    monkeypatch.setattr(Replica, "generate", generate)
    with pytest.raises(UserError, match="checkpoint is of step 3") as failure:
        run_recipe(served_recipe(served, tmp_path, init_from=served.adapter, retries=1))
    assert "rollout.timeout" not in str(failure.value)
    assert max(logprob_gaps(tmp_path)) < TOLERANCE
    assert read_metrics(tmp_path)[-1]["kl"] > 0.01  # The adapter has moved from where it started.
    output = capsys.readouterr().out
    assert output.count("no longer has the adapter") == (served.backend == "vllm")  # SGLang reloads it by itself.
    assert "--logprobs-mode" not in output


def test_the_command_that_export_prints_serves_the_adapter(tmp_path, capsys):
    folder = save_servable_model(tmp_path / "model", "qwen3_moe")
    model = save_random_adapter(folder, tmp_path / "trained", rank=9)
    assert main(["export", str(tmp_path / "trained"), "--format", "vllm", "--out", str(tmp_path / "served")]) == 0
    (command,) = [line for line in capsys.readouterr().out.splitlines() if "vllm serve" in line]
    served = Served("vllm", folder, unused_url())
    command += f" --host 127.0.0.1 --port {urlsplit(served.url).port}"
    prompt = [5, 9, 200, 31]
    with live_server("vllm", command, served.url, tmp_path / "server.log"):
        body = VLLM.request_body("adapter", prompt, 2**32 - 1, Decoding(2, frozenset()))
        reply = connection_to(served).request_json(VLLM.generate_route, body)
        with closing(build_task(served_recipe(served, tmp_path / "run"))) as task:
            task.connect()
    assert "Start it with --logprobs-mode" in capsys.readouterr().out  # This command is not meant for training.
    tokens, logprobs, _ = VLLM.parse_reply(reply)
    sample = Sample(np.array(prompt + tokens), np.arange(len(prompt + tokens)) >= len(prompt))
    torch.testing.assert_close(torch.tensor(logprobs), plain_logprobs(model, sample), atol=TOLERANCE, rtol=0)
