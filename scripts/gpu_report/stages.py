"""The report's stages: `python -m scripts.gpu_report.stages STAGE FOLDER SCRATCH`. One that fails raises."""

import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from lora_bridge import LoraSpec
from lora_bridge.cli.diagnosis import fast_path_checks, installed_versions
from lora_bridge.cpu_runtime.location import te_source_folder
from lora_bridge.data.sample import Sample
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.protocol import EngineSettings
from lora_bridge.ops.backends import choose_backend
from lora_bridge.recipe import load_recipe
from lora_bridge.sampling.protocol import Decoding, Request
from lora_bridge.sampling.runner import DecodeRunner
from lora_bridge.sampling.sampler import LocalSampler
from scripts.benchmark.models import with_ours
from scripts.gpu_report.report import ROOT, Report
from scripts.gpu_report.subject import Subject


def kernels(subject: Subject, report: Report) -> None:
    """Runs every kernel's self-check."""
    card = torch.cuda.get_device_name() if subject.on_gpu else "none: miniatures on the CPU, whose speed means nothing"
    report.write(gpu=card, **{name: version for name, version in installed_versions().items() if version})
    report.write(adapter_backend=str(choose_backend("auto", subject.device, torch.bfloat16)))
    failed = []
    for name, check in fast_path_checks(subject.device):
        report.write(fast_path=name, **{key: value for key, value in check.items() if value})
        if check["result"] == "wrong" or (subject.on_gpu and check["result"] == "unusable"):
            failed.append(name)
    if failed:
        raise SystemExit(f"These fast paths are off: {', '.join(failed)}")


def decode(subject: Subject, report: Report) -> None:
    """Times decode steps at 128 sequences of about 2,048 tokens, which is the middle of the recipe's rollout."""
    model = subject.model()
    with_ours(model, load_recipe("gpt-oss-20b", []).lora_spec())
    engine = TransformersEngine(model, EngineSettings())
    prompts = np.random.default_rng(0).integers(model.config.vocab_size, size=(128, subject.size(1984, 20)))
    requests = [Request(prompt, [seed]) for seed, prompt in enumerate(prompts)]
    run_steps = DecodeRunner.decode
    for wants_graphs in (True, False):
        rates: list[float] = []

        def timed(runner: DecodeRunner, batch: list, rates: list[float] = rates, profiles: bool = wants_graphs) -> None:
            before, start = sum(len(sequence.token_ids) for sequence in batch), time.perf_counter()
            if profiles and batch[0].num_left <= subject.size(16, 1):  # the last steps, which are not timed
                _report_costliest(lambda: run_steps(runner, batch), subject, report)
                return
            run_steps(runner, batch)
            rates.append((sum(len(sequence.token_ids) for sequence in batch) - before) / (time.perf_counter() - start))

        sampler = LocalSampler(model, engine.head.logits, len(requests), cuda_graphs=wants_graphs)
        with mock.patch.object(DecodeRunner, "decode", timed):
            sampler.sample(requests, Decoding(subject.size(129, 6), frozenset()))
        report.write(cuda_graphs=sampler.uses_graphs, tokens_per_second=round(statistics.median(rates)))
        if subject.on_gpu and wants_graphs and not sampler.uses_graphs:
            raise SystemExit("The decode step was not captured. The warning above says why.")


def grpo(subject: Subject, report: Report) -> None:
    """Runs one whole step of the gpt-oss-20b recipe by its own command."""
    model = subject.write_checkpoint("gpt-oss")
    rows = subject.write_rows("prompts.jsonl", {"prompt": subject.size(120, 8), "solution": 3})
    # A random model earns no real reward, and a step whose rewards are all equal has no backward pass.
    overrides = [f"model.path={model}", f"data.path={rows}", "train.steps=1", "grpo.reward=checksum"]
    if not subject.on_gpu:
        overrides += ["rollout.max_new_tokens=24", "train.batch_size=2"]
    recipe = load_recipe("gpt-oss-20b", overrides)
    faults = []
    for step in subject.train("grpo", "gpt-oss-20b", *overrides):  # reported before the run saves, which takes a while
        sampled = step["completion_length"] * recipe.train.batch_size * recipe.grpo.group_size
        shown = {key: step[key] for key in ("step_seconds", "rollout_seconds", "completion_length", "logprob_gap")}
        report.write(sampled_tokens_per_second=round(sampled / step["rollout_seconds"]), **shown)
        if not step["grad_norm"] > 0:
            faults.append("The step learnt nothing, so its time leaves the backward pass out.")
        if not step["logprob_gap"] <= recipe.grpo.max_logprob_gap:
            faults.append("The sampler's log-probabilities are not the trainer's.")
    if faults:
        raise SystemExit(" ".join(faults))


def sft(subject: Subject, report: Report) -> None:
    """Times SFT at Megatron-Bridge's published setting: rank 32 on attention and experts, in rows of 2,048 tokens."""
    model, length = subject.model(), subject.size(2048, 32)
    with_ours(model, LoraSpec(rank=32, targets=["attention", "experts"]))
    engine = TransformersEngine(model, EngineSettings(micro_batch_size=4))
    token_ids = np.random.default_rng(0).integers(model.config.vocab_size, size=(8, length))
    samples = [Sample(row, np.arange(length) > 0) for row in token_ids]

    def step() -> float:
        start = time.perf_counter()
        engine.forward_backward(samples, lambda _, logprobs: -logprobs.mean())
        engine.optim_step(1e-5)
        if subject.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    step()  # compiles the kernels
    rate = token_ids.size / statistics.median(step() for _ in range(3))
    peak = {"peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1)} if subject.on_gpu else {}
    report.write(tokens_per_second=round(rate), **peak)
    _report_costliest(step, subject, report)


def tests(subject: Subject, report: Report) -> None:
    """Runs the tests that need a GPU. Without one they are collected, and skipped."""
    command = ["make", "--silent", "test-gpu", f"PYTHON={sys.executable}"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as pytest:
        assert pytest.stdout is not None
        for line in pytest.stdout:
            print(line, end="")
            if re.search(r"^(FAILED|ERROR) |%\]$|^=+ .* in [\d.]+s", line):
                report.write(pytest=" ".join(line.strip("= \n").split()))
    if pytest.returncode:
        raise SystemExit("Some GPU tests failed.")


def megatron(subject: Subject, report: Report) -> None:
    """Trains two layers on the Megatron engine, over NCCL on a GPU, and compares with the transformers engine."""
    has_te = subject.on_gpu and find_spec("transformer_engine") is not None
    if not (find_spec("megatron") and find_spec("megatron.bridge") and (has_te or te_source_folder().is_dir())):
        report.write(skipped="it needs `lora-bridge install megatron`, or `lora-bridge install rehearsal`")
        return
    model = subject.write_checkpoint("two-layers", num_layers=2, packed=False)
    rows = subject.write_rows("chats.jsonl", {"prompt": 8, "completion": subject.size(400, 20)})
    overrides = [f"model.path={model}", f"data.path={rows}", "train.steps=3", "train.batch_size=8"]
    script = "scripts/train_lora.py" if has_te else "scripts/gpu_report/with_stand_ins.py"
    ours = list(subject.train("megatron", "gpt-oss-20b-sft", *overrides, "engine=megatron", script=script))
    report.write(kernels="Transformer Engine" if has_te else "torch stand-ins", **_by_step(ours))
    expected = list(subject.train("transformers", "gpt-oss-20b-sft", *overrides, "engine=transformers"))
    report.write(kernels="the transformers engine's", **_by_step(expected))
    # In bf16 the two round differently, which flips some routes.
    for key, tolerance in (("loss", 1e-2), ("grad_norm", 1e-1)):
        if not np.allclose(_by_step(ours)[key], _by_step(expected)[key], rtol=tolerance, atol=0):
            raise SystemExit(f"The two engines' {key} differ.")


def _by_step(steps: list[dict]) -> dict[str, list[float]]:
    return {key: [float(f"{step[key]:.5g}") for step in steps] for key in ("loss", "grad_norm", "tokens_per_second")}


def _report_costliest(work: Callable[[], Any], subject: Subject, report: Report) -> None:
    """Profiles `work`, and reports its ten most costly kernels. On a CPU those are torch's operators."""
    with profile(activities=[ProfilerActivity.CUDA if subject.on_gpu else ProfilerActivity.CPU]) as profiler:
        work()
    device_type = DeviceType.CUDA if subject.on_gpu else DeviceType.CPU
    events = [event for event in profiler.key_averages() if event.device_type == device_type]
    microseconds = {e.key: e.self_device_time_total if subject.on_gpu else e.self_cpu_time_total for e in events}
    for event in sorted(events, key=lambda event: -microseconds[event.key])[:10]:
        share = f"{microseconds[event.key] / sum(microseconds.values()):.1%}"
        report.write(share=share, ms=round(microseconds[event.key] / 1e3, 2), calls=event.count, kernel=event.key[:90])


if __name__ == "__main__":
    stage, folder, scratch = sys.argv[1:]
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    run = {each.__name__: each for each in (kernels, decode, grpo, sft, tests, megatron)}[stage]
    run(Subject(device, Path(scratch)), Report(Path(folder), stage))
