"""The servers' own code reads these exports in `make test-consumers`. Here are the rules that it confirmed."""

import os
import random
import stat
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel

from lora_bridge import UserError, load_adapter, save_adapter
from lora_bridge.formats import files
from lora_bridge.formats.export import consumer_tensors, export_adapter
from lora_bridge.formats.reading import read_adapter
from lora_bridge.models.adapted import find_sites, get_weights
from tests.formats.adapters import (
    EXPERT_MODES,
    MODELS,
    PREFIX,
    SHAPES,
    adapted,
    assert_same_logits,
    base,
    read,
    update,
    write,
)
from tests.tiny_models import MOE_FAMILIES, relative_error

FORMATS = ["peft", "vllm", "sglang"]
MIXED = {"rank": 6, "expert_rank": 2, "rslora": True}


def served(tensors, config, module):
    """What a reader that knows one r and one alpha makes of a pair."""
    a, b = (tensors[f"{PREFIX}{module}.lora_{letter}.weight"] for letter in "AB")
    return config["lora_alpha"] / config["r"] * b @ a


@pytest.mark.parametrize("mode", EXPERT_MODES)
@pytest.mark.parametrize("name", MODELS)
def test_every_format_comes_back_and_peft_gives_our_logits(name, mode, tmp_path):
    model, weights = adapted(name, experts=mode, **MIXED)
    for format in FORMATS[:2] if name == "dense_layer" else FORMATS:
        export_adapter(weights, tmp_path / format, format, config=model.config)
        again = load_adapter(base(name), tmp_path / format)
        assert_same_logits(again, model)
        sharing = [{n: (f.plan.shared_a, f.plan.shared_b) for n, f in w.items()} for w in (get_weights(again), weights)]
        assert sharing[0] == sharing[1]
    assert_same_logits(PeftModel.from_pretrained(base(name), tmp_path / "peft"), model)


@pytest.mark.parametrize("seed", range(24))
def test_a_random_adapter_keeps_its_update_through_a_chain_of_formats(seed, tmp_path):
    draw = random.Random(seed)
    targets = draw.choice([["experts"], ["attention"], ["all-linear"]])
    for_experts = {
        "expert_rank": draw.choice([None, "top_k", draw.randint(1, 9)]),
        "experts": draw.choice(EXPERT_MODES),
    }
    model, weights = adapted(
        draw.choice(sorted(SHAPES)),
        rank=draw.randint(1, 9),
        alpha=draw.uniform(0.5, 40),
        rslora=draw.random() < 0.5,
        targets=targets,
        **({} if targets == ["attention"] else for_experts),
    )
    again = weights
    for format in draw.sample(FORMATS, 3):
        export_adapter(again, tmp_path / format, format, config=model.config)
        again = read_adapter(tmp_path / format, find_sites(model).projections)
        assert again.keys() == weights.keys()
        assert max(relative_error(update(again[name]), update(weights[name])) for name in weights) < 1e-6


def test_an_export_keeps_the_bases_revision(tmp_path):
    model, weights = adapted("qwen3_moe")
    export_adapter(weights, tmp_path, "vllm", config=model.config, base_model="org/base", revision="v2")
    assert read(tmp_path)[1]["revision"] == "v2"
    assert "vllm serve org/base --revision v2" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("mode", EXPERT_MODES)
def test_our_own_files_come_back_exactly(mode, tmp_path):
    model, weights = adapted("dense_layer", experts=mode, dropout=0.1, targets=["all-linear", "router"], **MIXED)
    save_adapter(model, tmp_path)
    again = read_adapter(tmp_path, [factors.projection for factors in weights.values()])
    assert {name: f.plan for name, f in again.items()} == {name: f.plan for name, f in weights.items()}
    assert all(torch.equal(again[name].factor(f), weights[name].factor(f)) for name in weights for f in "ab")


def test_an_alpha_edited_in_the_config_beats_our_metadata(tmp_path):
    model, _ = adapted("llama")
    save_adapter(model, tmp_path)
    files.write_json(read(tmp_path)[1] | {"lora_alpha": 2}, tmp_path / "adapter_config.json")
    assert {f.plan.scale for f in get_weights(load_adapter(base("llama"), tmp_path)).values()} == {0.5}


@pytest.mark.parametrize("name", ["dense_layer", "qwen2_moe"])
@pytest.mark.parametrize("targets", [["all-linear", "router"], ["mlp"], ["layers.0.*down_proj"]])
def test_peft_loads_the_dense_layers_and_shared_experts_of_an_moe_model(name, targets, tmp_path):
    model, weights = adapted(name, targets=targets)
    first = next(key for key in weights if key.endswith("down_proj"))
    weights[first] = replace(weights[first], plan=replace(weights[first].plan, scale=3.0))
    save_adapter(model, tmp_path / "saved")
    assert_same_logits(PeftModel.from_pretrained(base(name), tmp_path / "saved"), model)
    export_adapter(weights, tmp_path / "patterns", config=model.config)
    ours = load_adapter(base(name), tmp_path / "patterns")
    assert get_weights(ours)[first].plan.scale == 3.0
    assert_same_logits(PeftModel.from_pretrained(base(name), tmp_path / "patterns"), ours)


@pytest.mark.parametrize("size", [{}, {"rank": 8, "alpha": 3}])
@pytest.mark.parametrize(
    ("family", "block", "leaves"),
    [
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
        ("granitemoe", "block_sparse_moe", ("gate_proj", "up_proj", "down_proj")),
    ],
)
def test_vllm_gets_one_matrix_for_each_expert(family, block, leaves, size):
    model, weights = adapted(family, experts="shared_outer", **MIXED)
    tensors, config = consumer_tensors(weights, "vllm", model.config, **size)
    gate_up, down = (update(f) for name, f in weights.items() if "layers.1." in name and ".experts." in name)
    for leaf, expected in zip(leaves, (*gate_up.chunk(2, 1), down), strict=True):
        modules = [f"model.layers.1.{block}.experts.{expert}.{leaf}" for expert in range(len(down))]
        torch.testing.assert_close(torch.stack([served(tensors, config, module) for module in modules]), expected)
    assert {len(x) for key, x in tensors.items() if "lora_A" in key} == ({8} if size else {2, 6})


def test_gpt_oss_rows_are_interleaved_for_vllm_and_gate_first_for_sglang():
    model, weights = adapted("gpt_oss", **MIXED)
    block = "model.layers.0.mlp.experts"
    expected = update(weights[f"{block}.gate_up_proj"])
    tensors, config = consumer_tensors(weights, "sglang", model.config)
    gate_first = torch.cat([expected[:, ::2], expected[:, 1::2]], 1)
    torch.testing.assert_close(served(tensors, config, f"{block}.gate_up_proj"), gate_first)
    tensors, config = consumer_tensors(weights, "vllm", model.config)
    a, b = (tensors[f"{PREFIX}{block}.base_layer.lora_{letter}.weight"] for letter in "AB")
    matmul = torch.einsum("ore,eri->eoi", b.view(64, -1, 4), a.view(4, -1, 32))
    torch.testing.assert_close(config["lora_alpha"] / config["r"] * matmul, expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_a_given_rank_and_alpha_are_the_only_ones(family, format, tmp_path):
    model, weights = adapted(family, experts="shared", **MIXED)
    tensors, config = consumer_tensors(weights, format, model.config, rank=7, alpha=11)
    assert (config["r"], config["lora_alpha"]) == (7, 11)
    assert not config.get("rank_pattern")
    assert not config.get("alpha_pattern")
    assert_same_logits(load_adapter(base(family), write(tmp_path, tensors, config)), model)


@pytest.mark.parametrize("format", FORMATS)
def test_a_consumer_may_change_its_tensors_in_place(format):
    model, weights = adapted("qwen3_moe", experts="shared")
    tensors, _ = consumer_tensors(weights, format, model.config)
    every = [*tensors.values(), *(factors.factor(f) for factors in weights.values() for f in "ab")]
    assert len({x.untyped_storage().data_ptr() for x in every}) == len(every)
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in tensors.values())


def test_sglang_gets_a_stack_of_one_only_when_it_expects_it():
    model, weights = adapted("gpt_oss", experts="shared_outer")
    keys = [f"{PREFIX}model.layers.0.mlp.experts.{p}_proj.lora_{f}.weight" for p in ("gate_up", "down") for f in "AB"]
    for shared_outer, counts in ((False, [4, 4, 4, 4]), (True, [1, 4, 4, 1])):
        tensors, _ = consumer_tensors(weights, "sglang", model.config, shared_outer=shared_outer)
        assert [len(tensors[key]) for key in keys] == counts
    with pytest.raises(UserError, match="each expert has its own"):
        consumer_tensors(adapted("gpt_oss")[1], "sglang", model.config, shared_outer=True)


@pytest.mark.parametrize(
    ("format", "target", "zeros"),
    [
        ("sglang", "k_proj", {"self_attn.q_proj": (64, 32), "self_attn.v_proj": (32, 32)}),
        ("sglang", "mlp.up_proj", {"mlp.gate_proj": (24, 32)}),
        ("sglang", "experts.down_proj", {"mlp.experts.gate_up_proj": (4, 40, 32)}),
        ("vllm", "experts.gate_up_proj", {"mlp.experts.3.down_proj": (32, 20)}),
    ],
)
def test_the_rest_of_a_fused_layer_is_filled_with_zeros_that_do_not_come_back(format, target, zeros, tmp_path):
    name = "qwen3_moe" if "experts" in target else "llama"
    model, weights = adapted(name, targets=[target])
    export_adapter(weights, tmp_path, format, config=model.config)
    for module, shape in zeros.items():
        assert torch.equal(served(*read(tmp_path), f"model.layers.1.{module}"), torch.zeros(shape))
    assert read_adapter(tmp_path, find_sites(base(name)).projections).keys() == weights.keys()


@pytest.mark.parametrize(
    ("name", "options", "format", "message"),
    [
        ("gpt_oss", {"targets": ["router", "attention"]}, "sglang", "routers.*lora-bridge merge"),
        ("dense_layer", {}, "sglang", "without its dense layers"),
        ("qwen2_moe", {}, "vllm", "qwen2_moe.*lora-bridge merge"),
        ("qwen2_moe", {"targets": ["mlp"]}, "sglang", "qwen2_moe.*lora-bridge merge"),
        ("llama", {"rank": 513}, "vllm", "up to 512"),
        ("llama", {}, "onnx", "peft, vllm, sglang"),
    ],
)
def test_what_cannot_be_served_is_refused_before_anything_is_written(name, options, format, message, tmp_path):
    model, weights = adapted(name, **options)
    with pytest.raises(UserError, match=message):
        export_adapter(weights, tmp_path / "out", format, config=model.config)
    assert not list(tmp_path.iterdir())


def test_a_rank_too_small_and_a_diverged_adapter_are_refused():
    model, weights = adapted("llama")
    with pytest.raises(UserError, match="raise the rank from 3"):
        consumer_tensors(weights, "vllm", model.config, rank=3, alpha=1)
    next(iter(weights.values())).b[0, 0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        consumer_tensors(weights, "vllm", model.config)


def test_a_failed_write_leaves_nothing_and_keeps_the_earlier_export(tmp_path, monkeypatch):
    model, weights = adapted("llama")
    export_adapter(weights, tmp_path / "old", config=model.config)
    before = {path: path.read_bytes() for path in (tmp_path / "old").iterdir()}

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(files, "write_json", full_disk)
    for folder in ("old", "new"):
        with pytest.raises(UserError, match="No space"):
            export_adapter(adapted("llama", rank=2)[1], tmp_path / folder, config=model.config)
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before
    assert os.listdir(tmp_path) == ["old"]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_files_follow_the_umask_and_the_card_is_one_that_the_hub_reads(umask, mode, tmp_path):
    model, weights = adapted("gpt_oss", rank=9)
    previous = os.umask(umask)
    try:
        export_adapter(weights, tmp_path / "out", "vllm", config=model.config, base_model="org/model")
    finally:
        os.umask(previous)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out").iterdir()] == [mode] * 3
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert card.data.base_model == "org/model"
    assert "--max-lora-rank 16" in card.text
