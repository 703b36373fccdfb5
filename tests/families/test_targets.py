"""Which layers the targets select in hybrid and multimodal models, and adapters from when `all-linear` took more."""

import json
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from lora_bridge import LoraSpec, get_weights, inject, load_adapter, save_adapter, train
from lora_bridge.cli import main
from lora_bridge.models.adapted import find_sites
from lora_bridge.rehearsal.miniature import byte_tokenizer
from lora_bridge.spec import layer_pattern, select_projections
from tests.formats.adapters import IDS, assert_same_logits
from tests.tiny_models import MULTIMODAL_FAMILIES, SPECIAL_FAMILIES, randomise_b, tiny_model

QKVO = "q_proj k_proj v_proj o_proj"
MLP = "gate_proj up_proj down_proj"


def selected(model, *targets):
    return select_projections(targets, (), find_sites(model).projections)


@pytest.mark.parametrize("family", [*SPECIAL_FAMILIES, *MULTIMODAL_FAMILIES])
def test_text_gives_every_adapter_of_all_linear_a_gradient_and_none_is_on_a_router(family):
    model = inject(tiny_model(family), LoraSpec(rank=2))
    weights = randomise_b(model)
    model(IDS, use_cache=False).logits.square().sum().backward()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert [name for name, p in trained.items() if p.grad is None or not p.grad.any()] == []
    assert not [name for name in weights if {"router", "gate", "shared_expert_gate"} & {*name.split(".")}]
    stacks = {name for name, p in model.named_parameters() if ".experts." in name and not p.requires_grad}
    assert stacks <= weights.keys()


@pytest.mark.parametrize(
    ("family", "group", "leaves"),
    [
        ("qwen3_5_moe", "attention", f"{QKVO} in_proj_qkv in_proj_z in_proj_b in_proj_a out_proj"),
        ("qwen3_5_moe", "mlp", MLP),
        ("qwen3_5_moe", "router", "gate shared_expert_gate"),
        ("glm_moe_dsa", "attention", "q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj o_proj"),
        ("glm_moe_dsa", "indexer.*", "wq_b wk weights_proj"),
        ("nemotron_h", "attention", f"{QKVO} in_proj"),
        ("nemotron_h", "mlp", "up_proj down_proj fc1_latent_proj fc2_latent_proj"),
        ("nemotron_h", "out_proj", "out_proj"),
        ("gemma4", "router", "proj"),
        ("gemma3", "attention", QKVO),
    ],
)
def test_a_group_has_these_layers(family, group, leaves):
    assert {projection.leaf for projection in selected(tiny_model(family), group)} == set(leaves.split())


def test_only_a_target_that_names_a_tower_reaches_it():
    model = tiny_model("gemma3")
    for target in ("q_proj", "*", "layers.0.*"):
        assert all("language_model" in p.name for p in selected(model, target))
    for target in ("towers", "vision_tower.*.q_proj"):
        assert all("vision_tower" in p.name for p in selected(model, target))


@pytest.mark.parametrize("model_type", ["llava", "idefics3", "qwen2_5_vl"])
def test_towers_stay_out_in_a_family_that_has_no_record(model_type):
    with torch.device("meta"):
        config = AutoConfig.for_model(model_type, text_config={"num_hidden_layers": 1, "pad_token_id": None})
        model = AutoModelForImageTextToText.from_config(config)
    names = [layer_pattern(p.name).split(".layers.*.")[-1] for p in selected(model, "all-linear")]
    assert sorted(name.split(".")[1] for name in names) == sorted(f"{QKVO} {MLP}".split())


@pytest.mark.parametrize(("family", "once_included"), [("qwen3_5_moe", "towers"), ("gemma4_text", "router")])
def test_an_adapter_from_when_all_linear_took_more_opens_whole(family, once_included, tmp_path):
    old = inject(tiny_model(family), LoraSpec(rank=2, targets=["all-linear", once_included]))
    weights = randomise_b(old)
    tiny_model(family).save_pretrained(tmp_path / "base")
    save_adapter(old, tmp_path / "adapter", base_model=str(tmp_path / "base"))
    for model in (tiny_model(family), inject(tiny_model(family), LoraSpec(rank=2))):
        loaded = get_weights(load_adapter(model, tmp_path / "adapter"))
        assert loaded.keys() == weights.keys()
        assert all(torch.equal(loaded[name].b, weights[name].b) for name in weights)
        assert_same_logits(model, old)
    assert main(["merge", str(tmp_path / "adapter"), "--out", str(tmp_path / "merged")]) == 0


@pytest.mark.slow
def test_a_run_from_when_all_linear_took_towers_resumes_with_them(tmp_path):
    tiny_model("gemma3").save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "recipe.yaml").write_text("engine: transformers\nlora: {rank: 2}\ndata: {path: 'generated:mixed'}\n")
    settings = {"model.path": str(tmp_path / "base"), "output_dir": str(tmp_path / "run"), "train.batch_size": 2}
    with mock.patch("lora_bridge.models.huggingface.roles._tower_modules", return_value=set()):
        train(tmp_path / "recipe.yaml", settings | {"train.steps": 1})
    result = train(tmp_path / "recipe.yaml", settings | {"train.steps": 2})
    assert len(result.metrics) == 2
    targets = json.loads((result.adapter / "adapter_config.json").read_text())["target_modules"]
    assert any("vision_tower" in name for name in targets)
