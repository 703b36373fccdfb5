"""Layouts and recipes that cannot work are refused before any weights load, with a way out."""

import os
import re
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_bridge import UserError
from lora_bridge.cli import main
from lora_bridge.engines.megatron.settings import MegatronSettings, ModelShape, check_layout
from lora_bridge.planning import capacity, engine_choice, installation
from lora_bridge.planning.known_models import known_config
from lora_bridge.planning.plan import Plan
from lora_bridge.recipe import load_recipe
from lora_bridge.recipe.workload import Workload
from tests.tiny_models import tiny_config

GPT_OSS, QWEN_MOE, DENSE = (
    ModelShape.from_config(known_config(name))
    for name in ("openai/gpt-oss-20b", "Qwen/Qwen3-30B-A3B", "Qwen/Qwen2.5-0.5B-Instruct")
)


@pytest.mark.parametrize(
    ("model", "ranks", "layout", "message"),
    [
        (GPT_OSS, 2, {"tp": 2, "pp": 2}, "not a multiple of tp x pp x cp = 4.*--nproc-per-node 4"),
        (GPT_OSS, 2, {"etp": 2}, "biases.*would work: parallel.etp=1"),
        (GPT_OSS, 3, {"ep": 3}, "32 experts.*parallel.ep=1"),
        (GPT_OSS, 16, {"tp": 8, "cp": 2}, "sinks"),
        (GPT_OSS, 5, {"pp": 5}, "24 layers"),
        (QWEN_MOE, 2, {"tp": 2, "sequence_parallel": False}, "need sequence parallelism"),
        (QWEN_MOE, 1, {"vpp": 2}, "vpp needs pp"),
        (DENSE, 4, {"tp": 4}, "14 attention heads.*parallel.tp=2"),
        (DENSE, 2, {"ep": 2}, "need a model with experts"),
        (DENSE, 2, {"overlap_param_gather": True}, "needs megatron.distributed_optimizer and overlap_grad_reduce"),
    ],
)
def test_the_cause_and_a_way_out_are_named(model, ranks, layout, message):
    with pytest.raises(UserError, match=message):
        check_layout(MegatronSettings(**layout), model, ranks)


@pytest.mark.parametrize(
    ("family", "changes", "overrides", "message"),
    [
        ("qwen3_5_moe", {}, ["parallel.tp=2", "parallel.cp=4"], "4 key heads of Gated DeltaNet.*parallel.tp=1"),
        ("qwen3_next", {"shared_expert_intermediate_size": 9}, ["parallel.tp=2"], "shared expert's width of 9"),
        ("glm4_moe", {"intermediate_size": 25}, ["parallel.tp=2"], "MLP width of 25"),
        ("glm4_moe", {"norm_topk_prob": False}, [], "norm_topk_prob=False.*Use engine=transformers"),
        ("glm4_moe", {"n_shared_experts": 2}, [], "builds one shared expert"),
        ("deepseek_v3", {"num_experts_per_tok": 3}, [], "by their best 3 scores"),
        ("deepseek_v3", {"rope_interleave": False}, [], "rope_interleave=False"),
        ("qwen3_next", {"mlp_only_layers": [0]}, [], "layers with a dense MLP"),
        ("qwen3_5_moe", {"attention_bias": True}, [], "attention_bias=True"),
    ],
)
def test_what_megatron_cannot_do_in_the_newer_families_is_refused_from_the_config(
    machine, tmp_path, family, changes, overrides, message
):
    machine(gpu=False, bridge=True, ranks=8)
    tiny_config(family, **changes).save_pretrained(tmp_path)
    recipe = load_recipe("qwen3-30b-a3b-sft", [f"model.path={tmp_path}", "engine=megatron", *overrides])
    with pytest.raises(UserError, match=message):
        engine_choice.choose_engine(recipe, rehearse=True)


def test_what_megatron_core_0_16_gets_wrong_is_refused_only_there():
    check_layout(MegatronSettings(tp=2), QWEN_MOE, 2)
    with pytest.raises(UserError, match=r"megatron-core 0\.16"):
        check_layout(MegatronSettings(tp=2), QWEN_MOE, 2, old_core=True)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.sampled_from([GPT_OSS, QWEN_MOE, DENSE]),
    st.sampled_from([1, 2, 6, 8, 16]),
    st.fixed_dictionaries(dict.fromkeys(("tp", "pp", "cp", "ep", "etp", "vpp"), st.sampled_from([1, 1, 2, 3, 4]))),
)
def test_the_suggested_layout_works(model, ranks, sizes):
    layout = MegatronSettings(**sizes)
    try:
        check_layout(layout, model, ranks)
    except UserError as error:
        changes = {key: int(size) for key, size in re.findall(r"parallel\.(\w+)=(\d+)", str(error))}
        check_layout(replace(layout, **changes), model, ranks)


@pytest.fixture
def machine(monkeypatch):
    def pretend(*, gpu, bridge, ranks=1):
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "")  # so that it is put back afterwards
        monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS")
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: gpu)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(installation, "find_spec", lambda name: object() if bridge else None)

    return pretend


@pytest.mark.parametrize(
    ("gpu", "bridge", "rehearse", "overrides", "expected"),
    [
        (True, True, False, [], "transformers"),
        (False, True, True, [], "transformers"),
        (False, True, True, ["parallel.pp=2"], "megatron"),
        (True, True, False, ["megatron.provider.moe_router_dtype=fp32"], "megatron"),
        (True, True, False, ["megatron.overlap_grad_reduce=true"], "megatron"),
        (True, False, False, ["megatron.overlap_grad_reduce=true"], "transformers"),
        (False, True, False, [], "transformers"),
        (True, False, False, [], "transformers"),
        (False, True, False, ["parallel.pp=2"], "megatron"),
        (True, True, False, ["model.path=ibm-granite/granite-3.1-1b-a400m-instruct"], "transformers"),
    ],
)
def test_auto_picks_an_engine_and_says_which(machine, capsys, gpu, bridge, rehearse, overrides, expected):
    machine(gpu=gpu, bridge=bridge, ranks=2)
    recipe = load_recipe("smollm2-grpo-cpu", ["engine=auto", *overrides])
    assert engine_choice.choose_engine(recipe, rehearse=rehearse).engine == expected
    assert f"Engine: {expected}" in capsys.readouterr().out


@pytest.fixture
def gpus_without_te(machine, monkeypatch):
    machine(gpu=True, bridge=True, ranks=8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(installation, "find_spec", lambda name: None if name == "transformer_engine" else object())


def test_a_missing_transformer_engine_is_refused_before_the_data_is_looked_at(gpus_without_te, capsys):
    assert main(["train", "--recipe", "gpt-oss-120b", "data.path=/no/such/rows.jsonl"]) == 2
    assert "Transformer Engine, and it is not installed. Run `lora-bridge install megatron`" in capsys.readouterr().err


def test_a_transformer_engine_that_cannot_be_imported_is_refused(gpus_without_te, monkeypatch):
    monkeypatch.setattr(installation, "find_spec", lambda name: object())
    monkeypatch.setattr(installation, "import_module", mock.Mock(side_effect=OSError("undefined symbol")))
    with pytest.raises(UserError, match=r"fails to import \(OSError: undefined symbol"):
        engine_choice.choose_engine(load_recipe("qwen3-30b-a3b-sft", ["parallel.ep=8"]), rehearse=False)


@pytest.mark.parametrize(("overrides", "expected"), [(["parallel.pp=2"], "1"), ([], None)])
def test_megatrons_variable_is_set_before_cuda_is_asked_anything(machine, monkeypatch, overrides, expected):
    machine(gpu=True, bridge=True, ranks=2)
    seen = set()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: seen.add(os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS")))
    engine_choice.choose_engine(load_recipe("qwen3-30b-a3b-sft", overrides), rehearse=False)
    assert seen == {expected}


@pytest.mark.parametrize("name", ["gpt-oss-20b-sft", "qwen3-30b-a3b-sft", "gpt-oss-20b"])
def test_without_a_gpu_the_large_recipes_give_the_rehearsal_command(machine, monkeypatch, name):
    machine(gpu=False, bridge=True)
    monkeypatch.setattr(sys, "argv", ["scripts/train_lora.py", "--recipe", name, "parallel.ep=4"])
    with pytest.raises(UserError) as refusal:
        engine_choice.choose_engine(load_recipe(name, ["parallel.ep=4"]), rehearse=False)
    command = f"torchrun --nproc-per-node 4 scripts/train_lora.py --recipe {name} parallel.ep=4 --rehearse"
    assert str(refusal.value).endswith(command)


def test_a_model_too_large_for_the_memory_is_refused(machine, monkeypatch):
    machine(gpu=False, bridge=False)
    monkeypatch.setattr(capacity.psutil, "virtual_memory", lambda: type("Memory", (), {"total": 32e9}))
    with pytest.raises(UserError, match=r"(?s)61\.1 GB for weights.*has 32\.0 GB.*--rehearse"):
        engine_choice.choose_engine(load_recipe("qwen3-30b-a3b-sft", ["train.require_gpu=false"]), rehearse=False)


def test_packed_experts_count_as_packed():
    def gigabytes(*overrides):
        recipe = load_recipe("gpt-oss-20b-sft", overrides)
        return round(Plan(recipe, lambda recipe: Workload(), 1).memory.weights / 1e9)

    assert (gigabytes(), gigabytes("model.keep_packed=false")) == (14, 42)
