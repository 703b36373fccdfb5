"""A program that uses the release's Python names, by their paths and with their keywords, keeps working."""

import json
import sys
import tomllib
from contextlib import closing
from importlib import import_module
from types import SimpleNamespace

import peft
import pytest
import torch

from lora_bridge import LoraSpec, UserError, adapters_disabled, inject, load_adapter, save_adapter
from lora_bridge.formats.export import consumer_tensors, export_adapter
from lora_bridge.models.families import get_weights
from lora_bridge.rewards import Answer, Reward, Score, load_reward
from lora_bridge.vendors import install_rocm_fallback
from tests.released import runs
from tests.released.runs import FIXTURES
from tests.support.ranks import ROOT, Ranks, check_id, checks_in

SPEC_DEFAULTS = {
    "rank": 32,
    "alpha": 32.0,
    "dropout": 0.0,
    "targets": ("all-linear",),
    "exclude": (),
    "experts": "per_expert",
    "expert_rank": None,
    "rslora": False,
    "seed": 0,
    "backend": "auto",
}
REWARD_FUNCTIONS = """
def ours(prompt, response, completion, label, fields):
    return (prompt, response, completion, label, fields["data_source"]) == ("Q", "A", "<think>T</think>A", "L", "S")

def verls(data_source, solution_str, ground_truth, extra_info):
    return {"score": (data_source, solution_str, ground_truth, extra_info) == ("S", "A", "L", {"index": 1})}
"""


@pytest.fixture
def model():
    return runs.load_base(FIXTURES / "gpt_oss" / "model")


def test_lora_spec_keeps_its_defaults_and_refuses_with_a_user_error():
    assert {name: getattr(LoraSpec(), name) for name in SPEC_DEFAULTS} == SPEC_DEFAULTS
    assert issubclass(UserError, ValueError)
    with pytest.raises(UserError, match="rank"):
        LoraSpec(rank=0)


def test_inject_load_disable_and_save(model, tmp_path):
    spec = LoraSpec(
        rank=3,
        alpha=5,
        dropout=0.0,
        targets=["attention", "experts"],
        exclude=["layers.0.self_attn.*"],
        experts="shared_outer",
        expert_rank=2,
        rslora=True,
        seed=3,
        backend="loop",
    )
    stored, expected = FIXTURES / "gpt_oss" / "adapter", runs.recorded("logprobs", "gpt_oss")
    assert inject(model=model, spec=spec) is model
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert {name.rpartition(".")[2] for name in trained} == {"lora_a", "lora_b"}
    assert load_adapter(model=model, path=stored) is model
    with adapters_disabled(model=model):
        assert runs.logprobs_of(model) == pytest.approx(expected["base"], abs=1e-5)
    assert runs.logprobs_of(model) == pytest.approx(expected["adapted"], abs=1e-5)
    save_adapter(model=model, path=str(tmp_path), base_model="org/model")
    runs.assert_same_adapter(tmp_path, stored)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"] == "org/model"


def test_inject_takes_a_peft_config(model):
    weights = get_weights(model=inject(model, peft.LoraConfig(r=2, lora_alpha=8, target_modules=["q_proj"])))
    assert list(weights) == [f"model.layers.{layer}.self_attn.q_proj" for layer in range(2)]
    for factors in weights.values():
        assert (factors.a.shape, factors.b.shape, factors.plan.scale) == ((2, 32), (48, 2), 4)


def test_export_adapter(model, tmp_path):
    weights = get_weights(load_adapter(model, FIXTURES / "gpt_oss" / "adapter"))
    export_adapter(weights, tmp_path / "default", config=model.config)
    runs.assert_same_adapter(tmp_path / "default", FIXTURES / "gpt_oss" / "adapter")
    source = {"base_model": "org/model", "revision": "v2"}
    export_adapter(weights=weights, folder=tmp_path / "served", format="sglang", config=model.config, **source)
    runs.assert_same_tensors(runs.tensors_of(tmp_path / "served"), runs.tensors_of(FIXTURES / "gpt_oss" / "sglang"))
    config = json.loads((tmp_path / "served" / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/model", "v2")


def test_consumer_tensors(model):
    weights = get_weights(load_adapter(model, FIXTURES / "gpt_oss" / "adapter"))
    tensors, _ = consumer_tensors(weights, "vllm", model.config)
    runs.assert_same_tensors(tensors, runs.tensors_of(FIXTURES / "gpt_oss" / "vllm"))
    options = {"rank": 7, "alpha": 14, "shared_outer": True}
    tensors, config = consumer_tensors(weights=weights, format="sglang", config=model.config, **options)
    assert (config["r"], config["lora_alpha"]) == (7, 14)
    assert all(7 in tensor.shape for tensor in tensors.values())
    assert {len(tensor) for tensor in tensors.values() if tensor.dim() == 3} == {1, 4}


def test_built_in_rewards():
    weights = {"math": 1, "gsm8k": 2, "last_number": 4, "exact_match": 8, "format": 16, "checksum": 0}
    answers = [Answer(prompt="Half of 1?", completion=r"\boxed{0.5}", label="1/2"), Answer("Half of 1?", "0.5")]
    with closing(load_reward(spec=weights, timeout_seconds=120)) as reward:
        assert isinstance(reward, Reward)
        assert reward.needs_label
        right, unlabelled = reward.score(answers=answers)
    assert isinstance(right, Score)
    assert (right.total, right.parts.keys(), right.error) == (23, weights.keys(), None)
    assert unlabelled.total == 0
    assert "label" in unlabelled.error


@pytest.mark.parametrize("function", ["ours", "verls"])
def test_a_reward_function_gets_the_arguments_that_it_names(function, tmp_path):
    (tmp_path / "mine.py").write_text(REWARD_FUNCTIONS)
    answer = Answer("Q", "<think>T</think>A", "L", fields={"data_source": "S", "extra_info": {"index": 1}})
    with closing(load_reward(f"{tmp_path / 'mine.py'}:{function}", timeout_seconds=120)) as reward:
        assert [(score.total, score.error) for score in reward.score([answer])] == [(1, None)]


def test_the_rocm_fallback_is_only_for_rocm():
    assert install_rocm_fallback() in ({False} if torch.version.hip is None else {False, True})


def test_the_entry_points():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["lora-bridge"] == "lora_bridge.cli:main"
    assert project["entry-points"]["verl.plugins"]["lora_bridge"] == "lora_bridge.integrations.verl_plugin"


@Ranks(join=False, fresh=True)
def test_importing_the_verl_plugin_teaches_verl_our_type(tmp_path):
    """One function stands for verl here. `make test-hosts` runs the real one."""
    package = tmp_path / "verl" / "workers" / "config"
    package.mkdir(parents=True)
    (tmp_path / "verl" / "__init__.py").touch()
    (package / "megatron_peft.py").write_text("def get_peft_cls(model_config, bridge, provider, dtype=None): ...")
    sys.path.insert(0, str(tmp_path))
    import_module("lora_bridge.integrations.verl_plugin")
    factory = import_module("verl.workers.config.megatron_peft")
    with pytest.raises(UserError, match="needs a rank"):
        factory.get_peft_cls(SimpleNamespace(lora={"type": "lora_bridge", "rank": 0}), "bridge", "provider")


@runs.needs_bridge
@pytest.mark.parametrize("check", checks_in("tests.released.bridge_checks"), ids=check_id)
def test_with_megatron_bridge(check, tmp_path):
    Ranks(prepare=runs.WITH_MEGATRON).run(check, tmp_path)
