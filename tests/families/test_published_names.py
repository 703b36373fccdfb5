"""Checkpoints as they are published, whose names and layouts differ from those of the model in memory."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lora_bridge import LoraSpec, UserError, export_adapter, inject, load_adapter, save_adapter
from lora_bridge.cli import main
from lora_bridge.engines.huggingface.loading import load_model, load_skeleton
from lora_bridge.engines.protocol import ModelSource
from tests.formats.adapters import PREFIX, assert_same_logits, logits, read
from tests.tiny_models import auto_class, randomise_b, relative_error, tiny_model

SPEC = LoraSpec(rank=4, alpha=5, expert_rank=2)


def publish(name, folder, change=lambda tensors: tensors, **options):
    """Saves the tiny model, and has `change` rewrite its tensors."""
    tiny_model(name).save_pretrained(folder, **options)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensors = {key: tensor.contiguous().clone() for key, tensor in change(tensors).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def merge(model, spec, folder):
    randomise_b(inject(model, spec))
    save_adapter(model, folder / "adapter", base_model=str(folder / "base"))
    assert main(["merge", str(folder / "adapter"), "--out", str(folder / "merged")]) == 0
    return folder / "merged"


def test_qwen3_5_merges_whole_from_an_adapter_of_its_language_model(tmp_path):
    """Its experts are fused on disk, and it has a layer for multi-token prediction, which transformers drops."""
    layer = "model.language_model.layers.1."

    def with_prediction_layer(tensors):
        return tensors | {key.replace(layer, "mtp.layers.1."): x for key, x in tensors.items() if layer in key}

    before = publish("qwen3_5_moe", tmp_path / "base", with_prediction_layer, save_original_format=False)
    assert f"{layer}mlp.experts.gate_up_proj" in before
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    merged = merge(model, SPEC, tmp_path)
    after = load_file(merged / "model.safetensors")
    assert after.keys() == before.keys()
    assert all(torch.equal(after[key], before[key]) for key in before if "language_model" not in key)
    assert relative_error(logits(auto_class("qwen3_5_moe").from_pretrained(merged)), logits(model)) < 1e-5
    assert_same_logits(load_adapter(tiny_model("qwen3_5_moe"), tmp_path / "adapter"), model)


def test_an_export_follows_the_checkpoint_and_not_the_class_that_was_loaded(tmp_path):
    publish("qwen3_5_moe", tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    export_adapter(randomise_b(inject(model, SPEC)), tmp_path / "served", "vllm", config=model.config)
    tensors, _ = read(tmp_path / "served")
    assert f"{PREFIX}model.language_model.layers.0.mlp.experts.base_layer.lora_A.weight" in tensors
    assert main(["verify", str(tmp_path / "served"), "--base-model", str(tmp_path / "base")]) == 0


def add_remote_code(folder, **changes):
    """Gives the checkpoint model code that does not import, as code for transformers 4 often does not."""
    (folder / "old.py").write_text("from transformers.utils import a_name_that_is_gone\n")
    values = json.loads((folder / "config.json").read_text()) | changes
    values["auto_map"] = {"AutoConfig": "old.Config", "AutoModelForCausalLM": "old.Model"}
    (folder / "config.json").write_text(json.dumps(values))


@pytest.mark.parametrize(("name", "published_as"), [("deepseek_v3", "kimi_k2"), ("kimi_k25", "kimi_k25")])
def test_kimi_loads_and_merges_without_the_code_that_it_comes_with(name, published_as, tmp_path):
    publish(name, tmp_path / "base")
    add_remote_code(tmp_path / "base", model_type=published_as)
    for trusts in (False, True):  # Its tokenizer needs that trust.
        source = ModelSource(str(tmp_path / "base"), torch.float32, trust_remote_code=trusts)
        model = load_model(source, torch.device("cpu"))
        assert type(load_skeleton(source)) is type(model)
        assert relative_error(logits(model), logits(tiny_model(name))) < 1e-5
    merged = merge(model, SPEC, tmp_path)
    assert json.loads((merged / "config.json").read_text())["model_type"] == published_as
    reloaded = load_model(ModelSource(str(merged), torch.float32), torch.device("cpu"))
    assert relative_error(logits(reloaded), logits(model)) < 1e-5


def test_a_checkpoint_that_needs_a_missing_package_gets_a_plain_error(tmp_path, monkeypatch):
    def need_package(*_, **__):
        raise ImportError("pip install compressed-tensors")

    publish("llama", tmp_path)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", need_package)
    with pytest.raises(UserError, match="pip install compressed-tensors"):
        load_model(ModelSource(str(tmp_path), torch.float32), torch.device("cpu"))


def transposed_experts(tensors):
    return {key: x.mT if ".experts." in key else x for key, x in tensors.items()}


def without_prefix(tensors):
    return {key.removeprefix("transformer."): x for key, x in tensors.items()}


@pytest.mark.parametrize(
    ("name", "change", "options"),
    [("qwen3_vl_moe", transposed_experts, {"save_original_format": False}), ("gpt2", without_prefix, {})],
)
def test_merge_finds_weights_that_are_stored_otherwise(name, change, options, tmp_path):
    publish(name, tmp_path / "base", change, **options)
    model = auto_class(name).from_pretrained(tmp_path / "base")
    before = logits(model)
    merged = auto_class(name).from_pretrained(merge(model, LoraSpec(rank=4), tmp_path))
    assert relative_error(logits(merged), logits(model)) < 1e-5 < 0.1 < relative_error(before, logits(model))
    assert main(["verify", str(tmp_path / "adapter")]) == 0


def test_tied_embeddings_of_a_multimodal_checkpoint_are_merged_apart(tmp_path):
    publish("gemma3", tmp_path / "base")
    model = tiny_model("gemma3")
    merged = merge(model, LoraSpec(rank=4, targets=["embeddings", "head"]), tmp_path)
    assert relative_error(logits(auto_class("gemma3").from_pretrained(merged)), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("llama4_text", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("nemotron_h", {"target_modules": ["in_proj"], "target_parameters": ["experts.up_proj", "experts.down_proj"]}),
    ],
)
def test_we_read_what_peft_writes(name, targets, tmp_path):
    torch.manual_seed(0)
    get_peft_model(tiny_model(name), LoraConfig(r=3, init_lora_weights=False, **targets)).save_pretrained(tmp_path)
    ours = logits(load_adapter(tiny_model(name), tmp_path))
    assert relative_error(ours, logits(PeftModel.from_pretrained(tiny_model(name), tmp_path))) < 1e-5
    assert relative_error(ours, logits(tiny_model(name))) > 1e-2
