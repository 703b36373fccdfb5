"""Every command and flag of the release, and each way to start them, still does its job."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from lora_bridge.cli import main
from tests.released import runs
from tests.released.runs import FIXTURES
from tests.support.ranks import ROOT

SHIPPED_RECIPES = [
    "gpt-oss-120b",
    "gpt-oss-20b",
    "gpt-oss-20b-sft",
    "granite-moe-cpu",
    "qwen2.5-0.5b",
    "qwen3-30b-a3b",
    "qwen3-30b-a3b-sft",
    "qwen3-4b",
    "smollm2-grpo-cpu",
]


def on_adapter(name, family, *flags, stored="adapter"):
    adapter, base = FIXTURES / family / stored, FIXTURES / family / "model"
    return main([name, str(adapter), "--base-model", str(base), *map(str, flags)])


def test_recipes_lists_the_shipped_ones_and_each_resolves(capsys):
    assert main(["recipes"]) == 0
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} >= set(SHIPPED_RECIPES)
    for name in SHIPPED_RECIPES:
        assert runs.shown_recipe(name, "train.steps=7")["train.steps"] == 7


@pytest.mark.parametrize("flag", ["--local-rank", "--local_rank"])
def test_train_takes_the_flag_that_older_launchers_add(flag):
    assert runs.shown_recipe("granite-moe-cpu", f"{flag}=0") == runs.shown_recipe("granite-moe-cpu")


def test_train_rehearses(tmp_path, capsys):
    settings = [f"output_dir={tmp_path / 'run'}", "engine=transformers"]
    assert runs.command("train", "--recipe", FIXTURES / "sft.yaml", "--rehearse", *settings) == 0
    assert "Rehearsal passed" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("format", "stored"), [("peft", "adapter"), ("vllm", "vllm"), ("sglang", "sglang")])
@pytest.mark.parametrize("family", runs.FAMILIES)
def test_export_writes_what_it_wrote(family, format, stored, tmp_path):
    assert on_adapter("export", family, "--format", format, "--out", tmp_path, "--trust-remote-code") == 0
    runs.assert_same_adapter(tmp_path, FIXTURES / family / stored)


@pytest.mark.parametrize("family", runs.FAMILIES)
def test_merge_gives_the_adapted_model(family, tmp_path):
    assert on_adapter("merge", family, "--out", tmp_path, "--trust-remote-code") == 0
    expected = runs.recorded("logprobs", family, "adapted")
    assert runs.logprobs_of(runs.load_base(tmp_path)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("flags", "dtype"), [([], torch.bfloat16), (["--float32"], torch.float32)])
def test_merge_keeps_the_bases_dtype_unless_asked_for_float32(flags, dtype, tmp_path):
    family, base, out = FIXTURES / "qwen3_moe", tmp_path / "base", tmp_path / "out"
    runs.load_base(family / "model").bfloat16().save_pretrained(base)
    assert main(["merge", str(family / "adapter"), "--base-model", str(base), "--out", str(out), *flags]) == 0
    assert {tensor.dtype for shard in out.glob("*.safetensors") for tensor in load_file(shard).values()} == {dtype}


def test_verify_gives_its_verdict_as_the_exit_status(capsys):
    assert on_adapter("verify", "gpt_oss", "--trust-remote-code") == 0
    assert "moves the logits" in capsys.readouterr().out
    assert on_adapter("verify", "gpt_oss", "--format", "peft", "--no-logits") == 0
    assert "moves the logits" not in capsys.readouterr().out
    for server in ("vllm", "sglang"):
        assert on_adapter("verify", "gpt_oss", stored=server) == 0
    assert on_adapter("verify", "gpt_oss", "--format", "sglang") == 1


def test_doctor_reports_as_text_and_as_json(capsys):
    assert runs.command("doctor") == 0
    assert "Platform" in capsys.readouterr().out
    assert runs.command("doctor", "--json") == 0
    printed = capsys.readouterr().out
    report, _ = json.JSONDecoder().raw_decode(printed, printed.index("{\n"))  # Its stderr may come first.
    sections = {"format_version", "cpu_runtime", "platform", "versions", "transformer_engine", "backends", "fallbacks"}
    assert report.keys() >= sections
    assert report["backends"]["float32"]["self_checks"]["loop"]["result"] == "passed"


def test_a_mistake_has_exit_status_2(capsys):
    assert main(["train", "--recipe", "granite-moe-cpu", "train.step=1"]) == 2
    assert "train.steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-m lora_bridge train --recipe granite-moe-cpu --show train.steps=77", "steps: 77"),
        ("scripts/train_lora.py --recipe granite-moe-cpu --show train.steps=77", "steps: 77"),
        ("-m lora_bridge.rehearsal.install --help", "python -m lora_bridge.rehearsal.install"),
    ],
)
def test_modules_and_scripts_run(arguments, expected):
    done = subprocess.run([sys.executable, *arguments.split()], cwd=ROOT, capture_output=True, text=True, check=True)
    assert expected in done.stdout
