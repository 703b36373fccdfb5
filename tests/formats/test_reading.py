"""Other programs' layouts, built here from their descriptions and checked against plain W + s * B @ A."""

import argparse
import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from lora_bridge import UserError, load_adapter, save_adapter
from lora_bridge.formats.reading import read_adapter
from lora_bridge.models.adapted import find_sites, get_weights, plans_of
from tests.formats.adapters import (
    PREFIX,
    adapted,
    assert_same_logits,
    base,
    edited,
    logits,
    read,
    update,
    with_updates,
    write,
)

PLAIN = {"peft_type": "LORA", "r": 4, "lora_alpha": 5, "target_modules": ["gate_proj", "up_proj", "down_proj"]}
Q = f"{PREFIX}model.layers.0.self_attn.q_proj"
EXPERTS = f"{PREFIX}model.layers.0.mlp.experts"


def separate_experts(name, block, leaves, *, size_of=lambda expert, leaf: (4, 5 / 4)):
    """Independent gate, up and down factors for each expert, and the updates that they add up to."""
    torch.manual_seed(0)
    tensors, updates = {}, {}
    for p in (p for p in find_sites(base(name)).projections if p.num_experts):
        updates[p.name] = whole = torch.zeros(p.num_experts, p.out_features, p.in_features)
        halves = (whole[:, ::2], whole[:, 1::2]) if name == "gpt_oss" else whole.chunk(2, 1)
        for leaf, part in [(leaves[2], whole)] if p.leaf == "down_proj" else zip(leaves, halves, strict=False):
            for expert in range(p.num_experts if leaf else 0):
                rank, scale = size_of(expert, leaf)
                a, b = torch.randn(rank, part.shape[2]) * 0.1, torch.randn(part.shape[1], rank) * 0.1
                module = f"{PREFIX}model.layers.{p.name.split('.')[2]}.{block}.experts.{expert}.{leaf}"
                tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
                part[expert] = scale * b @ a
    return tensors, updates


@pytest.mark.parametrize(
    ("name", "block", "leaves"),
    [
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
        ("qwen3_moe", "mlp", (None, "up_proj", None)),
        ("gpt_oss", "mlp", ("gate_proj", "up_proj", "down_proj")),
        ("gpt_oss", "mlp", (None, "up_proj", None)),
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
        ("granitemoe", "block_sparse_moe", ("w1", "w3", "w2")),
    ],
)
def test_separate_gate_and_up(name, block, leaves, tmp_path):
    tensors, updates = separate_experts(name, block, leaves)
    model = load_adapter(base(name), write(tmp_path, tensors, PLAIN))
    assert_same_logits(model, with_updates(base(name), updates))
    assert {plan.rank for key, plan in plans_of(model).items() if "gate_up" in key} == {8 if leaves[0] else 4}


def test_patterns_that_tell_gate_from_up_and_expert_from_expert(tmp_path):
    def size_of(expert, leaf):
        rank = 2 if leaf == "up_proj" else 4
        return rank, (9 if expert == 2 else 5) / rank**0.5

    tensors, updates = separate_experts("qwen3_moe", "mlp", PLAIN["target_modules"], size_of=size_of)
    patterns = {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {r"experts\.2\..*": 9}, "use_rslora": True}
    model = load_adapter(base("qwen3_moe"), write(tmp_path, tensors, PLAIN | patterns))
    assert_same_logits(model, with_updates(base("qwen3_moe"), updates))


def test_per_expert_keys_mean_to_us_what_they_mean_to_peft(tmp_path):
    write(tmp_path, separate_experts("qwen3_moe", "mlp", PLAIN["target_modules"])[0], PLAIN)
    assert_same_logits(
        load_adapter(base("qwen3_moe"), tmp_path), PeftModel.from_pretrained(base("qwen3_moe"), tmp_path)
    )


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "gpt_oss", "dense_layer"])
def test_all_linear_as_peft_saves_it(name, tmp_path):
    torch.manual_seed(0)
    theirs = get_peft_model(
        base(name), LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    )
    theirs.save_pretrained(tmp_path, safe_serialization=False)
    assert_same_logits(load_adapter(base(name), tmp_path), theirs.eval())


def gate_first(factors):
    b = factors.b
    return torch.cat([b[:, ::2], b[:, 1::2]], 1) if factors.projection.leaf == "gate_up_proj" else b


@pytest.mark.parametrize("mode", ["per_expert", "shared_outer"])
def test_what_miles_writes_for_gpt_oss(mode, tmp_path):
    model, weights = adapted("gpt_oss", experts=mode)
    tensors = {f"{name}.lora_A.weight": f.a for name, f in weights.items()}
    tensors |= {f"{name}.lora_B.weight": gate_first(f) for name, f in weights.items()}
    write(tmp_path, tensors, PLAIN, pickled=True)
    ours = load_adapter(base("gpt_oss"), tmp_path)
    assert_same_logits(ours, model)
    assert plans_of(ours) == plans_of(model)
    from_projections = read_adapter(tmp_path, find_sites(base("gpt_oss")).projections)
    assert all(torch.equal(from_projections[name].b, weights[name].b) for name in weights)


def test_a_shared_factor_beside_numbered_partners(tmp_path):
    """Megatron-Bridge's shared-outer layout for Qwen3-MoE."""
    model, weights = adapted("qwen3_moe", experts="shared_outer", targets=["experts"])
    tensors = {}
    for name, f in weights.items():
        block = name.rpartition(".")[0]
        if name.endswith("down_proj"):
            tensors[f"{name}.lora_B.weight"] = f.b
            tensors |= {f"{block}.{expert}.down_proj.lora_A.weight": a for expert, a in enumerate(f.a)}
            continue
        for leaf, half in zip(("gate_proj", "up_proj"), f.b.chunk(2, 1), strict=True):
            tensors[f"{block}.{leaf}.lora_A.weight"] = f.a
            tensors |= {f"{block}.{expert}.{leaf}.lora_B.weight": b for expert, b in enumerate(half)}
    ours = load_adapter(base("qwen3_moe"), write(tmp_path, tensors, PLAIN))
    assert_same_logits(ours, model)
    assert plans_of(ours) == plans_of(model)


@pytest.mark.parametrize("release", ["0.5", "0.8"])
def test_what_megatron_bridge_writes_for_gpt_oss(release, tmp_path):
    model, weights = adapted("gpt_oss", targets=["experts"])
    tensors = {}
    for name, f in weights.items():
        module = PREFIX + name.removesuffix(".down_proj").replace("gate_up_proj", "base_layer")
        a, b = f.a.flatten(0, 1), f.b.permute(1, 2, 0).flatten(1)
        if release == "0.5":
            a, b = gate_first(f).mT.flatten(0, 1), a.T
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    config = PLAIN | {"target_modules": [], "target_parameters": list(weights), "auto_mapping": None}
    assert_same_logits(load_adapter(base("gpt_oss"), write(tmp_path, tensors, config)), model)

    square = {key: x for key, x in tensors.items() if "base_layer" not in key}
    with pytest.raises(UserError, match="square"):
        load_adapter(base("gpt_oss"), write(tmp_path, square, config | {"target_parameters": ["down_proj"]}))


def test_unsloth_has_to_say_its_column_order(tmp_path):
    model, _ = adapted("qwen3_moe", rank=3)
    save_adapter(model, tmp_path)
    with edited(tmp_path) as (tensors, config):
        config["auto_mapping"] = {"unsloth_fixed": True}
        for key in (key for key in tensors if "experts" in key and "lora_B" in key):
            tensors[key] = tensors[key].unflatten(1, (3, 4)).mT.flatten(1)
    with pytest.raises(UserError, match="lora_B_layout"):
        load_adapter(base("qwen3_moe"), tmp_path)
    with edited(tmp_path) as (_, config):
        config["lora_B_layout"] = "grouped_by_expert"
    assert_same_logits(load_adapter(base("qwen3_moe"), tmp_path), model)


def test_a_hub_name_and_bf16_tensors(tmp_path):
    model, weights = adapted("llama")
    save_adapter(model, tmp_path / "saved")
    tensors, config = read(tmp_path / "saved")
    repository, commit = tmp_path / "hub" / "models--org--adapter", "a" * 40
    write(repository / "snapshots" / commit, {key: x.bfloat16() for key, x in tensors.items()}, config)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    for name, factors in get_weights(load_adapter(base("llama"), "org/adapter")).items():
        assert torch.equal(factors.b, weights[name].b.bfloat16().float())
    with pytest.raises(UserError, match="org/other is not a folder here"):
        load_adapter(base("llama"), "org/other")


def drop(tensors, text):
    for key in [key for key in tensors if text in key]:
        del tensors[key]


FAULTS = {
    "lacks its lora_B": lambda t, c: t.pop(f"{Q}.lora_B.weight"),
    "q_proj, but lacks the tensors": lambda t, c: drop(t, Q),
    "gate_up_proj, but lacks the tensors": lambda t, c: drop(t, f"{EXPERTS}.base_layer"),
    "no projection matches .*lm_head": lambda t, c: t.update({f"{PREFIX}lm_head.weight": torch.ones(4, 32)}),
    "no projection matches .*layers.2": lambda t, c: t.update({f"{Q}.lora_A.weight".replace("0", "2"): torch.ones(1)}),
    "no projection matches .*experts.4": lambda t, c: t.update({f"{EXPERTS}.4.w1.lora_A.weight": torch.ones(1)}),
    "one factor twice": lambda t, c: t.update({f"{Q}.lora_A.weight".removeprefix(PREFIX): torch.ones(4, 32)}),
    "twice, in different layouts": lambda t, c: t.update({f"{EXPERTS}.0.w1.lora_A.weight": torch.ones(4, 32)}),
    r"is \[4, 31\]": lambda t, c: t.update({f"{Q}.lora_A.weight": torch.ones(4, 31)}),
    r"need \[3, 32\]": lambda t, c: c.update(r=3),
    "not finite": lambda t, c: t[f"{EXPERTS}.lora_B.weight"][-1].fill_(torch.inf),
    "Quantised": lambda t, c: t.update({f"{Q}.lora_A.weight": torch.ones(4, 32, dtype=torch.int8)}),
    "no tensors": lambda t, c: t.clear(),
    "use_dora": lambda t, c: c.update(use_dora=True),
    "an_option_of_the_future": lambda t, c: c.update(an_option_of_the_future=1),
    "peft_type='IA3'": lambda t, c: c.update(peft_type="IA3"),
    "lora_alpha cannot be '5'": lambda t, c: c.update(lora_alpha="5"),
    "lora_alpha cannot be None": lambda t, c: c.update(lora_alpha=None),
    "alpha must be above 0": lambda t, c: c.update(lora_alpha=0),
    "alpha_pattern cannot be": lambda t, c: c.update(alpha_pattern={"q_proj": "2"}),
    "bad regular expression": lambda t, c: c.update(rank_pattern={"(": 2}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_adapter_is_refused_and_changes_nothing(message, tmp_path):
    save_adapter(adapted("qwen3_moe", seed=7)[0], tmp_path)
    with edited(tmp_path) as (tensors, config):
        FAULTS[message](tensors, config)
    model, _ = adapted("qwen3_moe")
    before = logits(model)
    with pytest.raises(UserError, match=message):
        load_adapter(model, tmp_path)
    assert torch.equal(logits(model), before)


def test_a_missing_expert_is_refused(tmp_path):
    tensors, _ = separate_experts("qwen3_moe", "mlp", PLAIN["target_modules"])
    drop(tensors, f"{EXPERTS}.2.")
    with pytest.raises(UserError, match="expert 2"):
        load_adapter(base("qwen3_moe"), write(tmp_path, tensors, PLAIN))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("adapter_model.safetensors", lambda data: data[:-9], "whole copy"),
        ("adapter_model.safetensors", lambda data: data.replace(b'version\\": 1', b'version\\": 2'), "newer"),
        ("adapter_config.json", lambda data: b"[]", "JSON object"),
        ("adapter_config.json", lambda data: data[:-9], "Cannot read"),
        ("adapter_config.json", lambda data: data.replace(b"{", b'{"lora_alpha": 1,', 1), "two values"),
    ],
)
def test_damaged_files_are_refused(file, change, message, tmp_path):
    save_adapter(adapted("llama")[0], tmp_path)
    (tmp_path / file).write_bytes(change((tmp_path / file).read_bytes()))
    with pytest.raises(UserError, match=message):
        load_adapter(base("llama"), tmp_path)


@pytest.mark.parametrize("content", [{"args": argparse.Namespace(rank=4)}, {"step": 3}, [torch.ones(1)]])
def test_only_plain_tensors_are_taken_from_a_pickle(content, tmp_path):
    with pytest.raises(UserError, match="not a plain mapping"):
        load_adapter(base("llama"), write(tmp_path, content, PLAIN, pickled=True))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(encoding, tmp_path):
    model, weights = adapted("llama")
    save_adapter(model, tmp_path)
    text = json.dumps(read(tmp_path)[1], indent=1)
    (tmp_path / "adapter_config.json").write_text(text, encoding=encoding, newline="\r\n")
    expected = with_updates(base("llama"), {name: update(factors) for name, factors in weights.items()})
    assert_same_logits(load_adapter(base("llama"), tmp_path), expected)
