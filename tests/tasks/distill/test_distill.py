"""On-policy distillation: its gradient, each kind of teacher, and whole runs."""

import json
import shutil
from contextlib import closing

import pytest
import torch
from transformers import AutoModelForCausalLM

from lora_bridge import load_adapter
from lora_bridge.cli import main
from lora_bridge.errors import UserError
from lora_bridge.rehearsal.miniature import byte_tokenizer
from lora_bridge.tasks.distill.losses import token_losses
from lora_bridge.trainer.building import build_engine, build_task
from tests.engines.tiny_engines import full_logits
from tests.rollouts.loopback_server import LoopbackServer
from tests.support.ranks import Ranks
from tests.trainer.runs import assert_close, assert_identical

DISTILL = ("task=distill", "data.path=generated:arithmetic", "distill.answers_per_prompt=2", "rollout.max_new_tokens=3")


@pytest.fixture
def serve(tiny_folder):
    servers = []

    def serve(backend, model="teacher"):
        servers.append(LoopbackServer(backend, AutoModelForCausalLM.from_pretrained(tiny_folder / model)))
        servers[-1].tokenizer = byte_tokenizer()
        return servers[-1]

    yield serve
    for server in servers:
        server.server_close()


def as_teacher(server):
    return f"distill.teacher={server.url}", f"distill.teacher_backend={server.backend}"


@pytest.mark.parametrize("staleness", [0, 0.1])
def test_the_expected_loss_and_gradient_are_those_of_the_exact_reverse_kl(staleness):
    logits, teacher, noise = torch.randn(3, 11, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    student = logits.requires_grad_().log_softmax(0)
    teacher = teacher.log_softmax(0)
    sampler = (logits.detach() + staleness * noise).log_softmax(0)
    exact = torch.nn.functional.kl_div(teacher, student, log_target=True, reduction="sum")
    expected = (sampler.exp() * token_losses(student, teacher, sampler)).sum()
    torch.testing.assert_close(expected, exact)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits, retain_graph=True) for loss in (expected, exact)))


@pytest.mark.parametrize("kind", ["model", "adapter", "vllm", "sglang"])
def test_each_kind_of_teacher_gives_the_kl_of_stock_transformers(kind, new_run, tiny_folder, serve):
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(tiny_folder / name)
        for name in ("model", "model" if kind == "adapter" else "teacher")
    )
    if kind == "adapter":
        load_adapter(teacher, tiny_folder / "sft/adapter")
    folders = {"model": "teacher", "adapter": "sft/adapter"}
    settings = [f"distill.teacher={tiny_folder / folders[kind]}"] if kind in folders else as_teacher(serve(kind))
    recipe = new_run("run", *DISTILL, "data.eval_rows=2", *settings).recipe()
    with closing(build_task(recipe)) as task:
        task.connect()
        task.start(build_engine(recipe, "transformers"))
        samples = [answer.sample for group in task.score_held_out(task.data.eval) for answer in group]
        metrics = task.evaluate()

    @torch.no_grad()
    def logprobs(model):
        picked = (
            full_logits(model.eval(), s).log_softmax(1).gather(1, torch.from_numpy(s.token_ids[s.supervised])[:, None])
            for s in samples
        )
        return torch.cat(list(picked))

    expected = float((logprobs(student) - logprobs(teacher)).mean())
    assert abs(expected) > 1e-3
    assert metrics["eval_kl"] == pytest.approx(expected, abs=1e-5)


def test_a_run_resumes_bit_for_bit_and_a_served_teacher_teaches_the_same(new_run, tiny_folder, serve):
    whole = new_run("whole", *DISTILL, f"distill.teacher={tiny_folder}/teacher").train()
    assert whole.column("loss") == pytest.approx(whole.column("kl"), abs=1e-5)
    assert len(whole.lines("samples.jsonl")) == 6
    assert_identical(new_run("halves", *whole.overrides).train("train.steps=2").train(), whole)
    assert_close(new_run("served", *DISTILL, *as_teacher(serve("sglang"))).train(), whole, tolerance=1e-3)


@pytest.mark.slow
def test_a_student_on_a_server_one_step_ahead_resumes_bit_for_bit(new_run, tiny_folder, serve):
    rollout = ("rollout.backend=vllm", f"rollout.url={serve('vllm', 'model').url}", "rollout.max_staleness=1")
    whole = new_run("whole", *DISTILL, f"distill.teacher={tiny_folder}/sft/adapter", *rollout, "train.steps=4").train()
    assert whole.column("policy_version") == [0, 0, 1, 2]
    assert max(whole.column("logprob_gap")) < 1e-5
    assert_identical(new_run("halves", *whole.overrides).train("train.steps=2").train(), whole)


def test_a_teacher_with_another_tokenizer_is_refused_before_any_weights_load(new_run, tiny_folder, tmp_path):
    other = shutil.copytree(tiny_folder / "teacher", tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(UserError, match="another tokenizer, in which 2 of the student's tokens differ: 'a'"):
        build_task(new_run("run", *DISTILL, f"distill.teacher={other}").recipe())


@pytest.mark.parametrize(
    ("route", "reply", "message"),
    [
        ("/detokenize", {"prompt": "other text"}, "has another tokenizer"),
        ("/v1/models", {"data": [{"id": "base", "max_model_len": 9}]}, "context of 9 tokens.*--max-model-len"),
        ("/v1/completions", {"choices": [{"prompt_logprobs": None}]}, "did not return a log-probability"),
        ("/v1/completions", {"choices": [{"prompt_logprobs": [None, {"1": {"logprob": 3}}]}]}, "did not return a log"),
        ("/v1/models", "<html>", "Check distill.teacher"),
    ],
)
def test_an_unfit_server_is_refused_before_any_weights_load(route, reply, message, new_run, serve):
    server = serve("vllm")
    server.faults[route] = [lambda _: (200, reply)]
    recipe = new_run("run", *DISTILL, *as_teacher(server)).recipe()
    with closing(build_task(recipe)) as task, pytest.raises(UserError, match=message):
        task.connect()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", "needs distill.teacher"),
        ("distill.teacher={0}/sft", "is a run. Name one of its adapters"),
        ("distill.teacher={0}/nothing", "is no folder"),
        ("distill.teacher={0}/cache", "Cannot read the config of distill.teacher"),
        ("distill.teacher={0}/sft/adapter model.path={0}/teacher lora.targets=mlp", "teacher=.*does not fit"),
        ("distill.teacher={0}/teacher distill.teacher_backend=vllm", "needs an address"),
        ("distill.teacher={0}/teacher rollout.temperature=0.7", "Set it to 1"),
        ("distill.teacher={0}/teacher rollout.max_turns=2", "samples one answer"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message, new_run, tiny_folder):
    with pytest.raises(UserError, match=message):
        new_run("run", *DISTILL, *settings.format(tiny_folder).split()).train()


def test_unused_keys_and_columns_are_reported(new_run, tiny_folder, capsys):
    run = new_run("run", *DISTILL, f"distill.teacher={tiny_folder}/teacher", "grpo.kl_coef=0.1")
    assert main(["preview", *run.arguments()]) == 0
    output = capsys.readouterr()
    assert "task=distill ignores grpo.kl_coef" in output.err
    assert "unused columns: 'answer'" in output.out


@pytest.mark.slow
def test_it_is_rehearsed_without_its_teacher(capsys):
    arguments = ["train", "--recipe", "qwen3-30b-a3b-sft", "--rehearse", "task=distill", "distill.teacher=org/large"]
    assert Ranks(join=False, fresh=True).run(main, arguments) == [0]
    assert "Rehearsal passed" in capsys.readouterr().out
