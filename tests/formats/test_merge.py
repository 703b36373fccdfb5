"""Plain transformers loads the merged checkpoint, and must give the adapter's logits."""

import json
import re
import shutil
import weakref

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lora_bridge import load_adapter, save_adapter
from lora_bridge.cli import main
from lora_bridge.formats import base_checkpoint, merging
from tests.formats.adapters import EXPERT_MODES, MODELS, adapted, assert_same_logits, base, update

# A key of each family's published checkpoints.
ON_DISK = {
    "gpt_oss": "mlp.experts.gate_up_proj",
    "qwen3_moe": "mlp.experts.3.up_proj.weight",
    "mixtral": "block_sparse_moe.experts.3.w3.weight",
    "granitemoe": "block_sparse_moe.input_linear.weight",
}


def shards(folder):
    return {path.name: load_file(path) for path in sorted(folder.glob("*.safetensors"))}


def tensors_in(folder):
    return {key: x for shard in shards(folder).values() for key, x in shard.items()}


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values())
    return model


def prepare(tmp_path, name, *, dtype=torch.float32, saving=None, **options):
    base(name).to(dtype).save_pretrained(tmp_path / "base", **{"max_shard_size": "40KB", **(saving or {})})
    model, weights = adapted(name, **options)
    save_adapter(model, tmp_path / "adapter", base_model=str(tmp_path / "base"))
    return model, weights


def merge(tmp_path, *flags, out="out"):
    return main(["merge", str(tmp_path / "adapter"), "--out", str(tmp_path / out), *flags])


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {"experts": mode, "targets": ["all-linear", "router"]}) for name in MODELS for mode in EXPERT_MODES]
    + [(name, {}) for name in ("qwen2_moe", "qwen2", "qwen3", "llama")],
)
def test_merged_logits_in_the_checkpoints_own_layout(name, options, tmp_path):
    model, _ = prepare(tmp_path, name, **options)
    assert merge(tmp_path) == 0
    assert_same_logits(load(tmp_path / "out"), model)
    before, after = (
        {file: {key: (x.shape, x.dtype) for key, x in shard.items()} for file, shard in shards(tmp_path / side).items()}
        for side in ("base", "out")
    )
    assert after == before
    assert len(after) > 2
    keys = tensors_in(tmp_path / "out").keys()
    assert f"model.layers.1.{ON_DISK.get(model.config.model_type, 'self_attn.q_proj.weight')}" in keys
    assert ("lm_head.weight" in keys) != model.config.tie_word_embeddings


@pytest.mark.parametrize("name", ["qwen3_moe_square", "mixtral", "granitemoe_square_gate_up"])
def test_a_single_file_with_the_names_of_transformers_5(name, tmp_path):
    model, _ = prepare(tmp_path, name, saving={"max_shard_size": "1GB", "save_original_format": False})
    (tmp_path / "base" / "tokenizer.json").write_text("{}")
    for stale in ("pytorch_model.bin", "consolidated.00.pt"):
        (tmp_path / "base" / stale).touch()
    assert merge(tmp_path) == 0
    assert_same_logits(load(tmp_path / "out"), model)
    files = {path.name for path in (tmp_path / "out").iterdir()}
    assert files == {"model.safetensors", "config.json", "generation_config.json", "tokenizer.json", "README.md"}


@pytest.mark.parametrize("name", ["gpt_oss", "gpt_oss_wide"])
def test_an_mxfp4_base_merges_to_bf16(name, tmp_path, capsys):
    _, weights = prepare(tmp_path, name, dtype=torch.bfloat16, saving={"max_shard_size": "1GB"})
    folder, generator = tmp_path / "base", torch.Generator().manual_seed(0)
    plain = {key: x.clone() for key, x in tensors_in(folder).items()}
    stored, scales = dict(plain), {}
    for key in (key for key in plain if key.endswith("_proj")):
        experts, inputs, outputs = stored.pop(key).shape
        shape = (experts, outputs, inputs // 32)
        stored[f"{key}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales[f"{key}_scales"] = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
        plain[key] = convert_moe_packed_tensors(stored[f"{key}_blocks"], scales[f"{key}_scales"])
    (folder / "model.safetensors").unlink()
    files = {"a.safetensors": stored, "b.safetensors": scales}
    for file, tensors in files.items():
        save_file(tensors, folder / file)
    index = {"weight_map": {key: file for file, tensors in files.items() for key in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))

    assert merge(tmp_path) == 0
    assert "no longer quantised" in capsys.readouterr().out
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_text())
    merged = tensors_in(tmp_path / "out")
    assert {key: x.dtype for key, x in merged.items()} == dict.fromkeys(plain, torch.bfloat16)
    for key in (key for key in plain if key.endswith("_proj")):
        torch.testing.assert_close(merged[key], (plain[key] + update(weights[key]).mT).bfloat16())
    largest = max(path.stat().st_size for path in folder.iterdir())
    assert all(sum(x.nbytes for x in shard.values()) <= largest for shard in shards(tmp_path / "out").values())

    assert merge(tmp_path, "--float32", out="exact") == 0
    expected = base(name)
    expected.load_state_dict(plain)
    assert_same_logits(load(tmp_path / "exact"), load_adapter(expected, tmp_path / "adapter"))


@pytest.mark.parametrize(("alpha", "warns"), [(5, False), (0.02, True)])
def test_the_report_is_what_the_files_show(alpha, warns, tmp_path, capsys):
    _, weights = prepare(tmp_path, "llama", dtype=torch.bfloat16, alpha=alpha, targets=["up_proj", "q_proj"])
    assert merge(tmp_path) == 0
    before, after = tensors_in(tmp_path / "base"), tensors_in(tmp_path / "out")
    wanted = torch.cat([update(factors).flatten() for factors in weights.values()])
    change = torch.cat([(after[f"{n}.weight"].float() - before[f"{n}.weight"].float()).flatten() for n in weights])
    printed = capsys.readouterr().out
    expected = [
        100 * (change @ wanted / (wanted @ wanted)).item(),
        100 * ((change - wanted).norm() / wanted.norm()).item(),
    ]
    assert [float(figure) for figure in re.findall(r"([\d.]+)%", printed)] == pytest.approx(expected, abs=0.06)
    assert ("warning" in printed) == warns
    assert {key for key in before if not torch.equal(before[key], after[key])} == {f"{n}.weight" for n in weights}


def test_a_base_that_transformers_cached_merges_offline(tmp_path):
    model, _ = prepare(tmp_path, "llama")
    repository, commit = tmp_path / "hub" / "models--org--model", "a" * 40
    shutil.copytree(tmp_path / "base", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert merge(tmp_path, "--base-model", "org/model") == 0
    assert_same_logits(load(tmp_path / "out"), model)


def test_one_shard_is_held_at_a_time(tmp_path, monkeypatch):
    prepare(tmp_path, "qwen3_moe")
    written, read = [], merging.BaseCheckpoint.read

    def save_and_watch(tensors, *arguments):
        save_file(tensors, *arguments)
        written.extend(map(weakref.ref, tensors.values()))

    def read_if_released(checkpoint, *arguments):
        assert all(reference() is None for reference in written)
        return read(checkpoint, *arguments)

    monkeypatch.setattr(merging, "save_file", save_and_watch)
    monkeypatch.setattr(merging.BaseCheckpoint, "read", read_if_released)
    assert merge(tmp_path) == 0
    assert len(written) == len(tensors_in(tmp_path / "base"))


@pytest.mark.parametrize("flags", [[], ["--float32"]])
def test_a_shard_is_not_opened_again_for_each_tensor(flags, tmp_path, monkeypatch):
    opened = []
    safe_open = base_checkpoint.safe_open
    monkeypatch.setattr(base_checkpoint, "safe_open", lambda *args: opened.append(args) or safe_open(*args))
    prepare(tmp_path, "qwen3_moe", dtype=torch.bfloat16, saving={"max_shard_size": "1GB"})
    assert merge(tmp_path, *flags) == 0
    assert len(tensors_in(tmp_path / "out")) > 40
    assert len(opened) == 1 + len(shards(tmp_path / "out"))


def test_a_large_shard_is_not_left_mapped_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(base_checkpoint, "_MAX_MAPPED_BYTES", 10_000)
    closed = []
    close_files = merging.BaseCheckpoint.close_files
    monkeypatch.setattr(merging.BaseCheckpoint, "close_files", lambda self: closed.append(close_files(self)))
    model, _ = prepare(tmp_path, "qwen3_moe", saving={"max_shard_size": "1GB"})
    assert merge(tmp_path) == 0
    assert 3 < len(closed) <= 1 + (tmp_path / "base" / "model.safetensors").stat().st_size // 10_000
    assert_same_logits(load(tmp_path / "out"), model)


def test_the_card_is_not_the_bases(tmp_path):
    _, weights = prepare(tmp_path, "llama")
    (tmp_path / "base" / "README.md").write_text(base_card := "---\nlicense: mit\n---\n# Base\nIt scores 99.\n")
    projections = [factors.projection for factors in weights.values()]
    merging.merge_adapter(weights, projections, tmp_path / "base", tmp_path / "out", base_model="org/model")
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert (card.data.base_model, card.data.base_model_relation) == ("org/model", "finetune")
    assert "with a LoRA adapter merged in" in card.text
    assert "99" not in card.text
    assert (tmp_path / "out" / "README.base.md").read_text() == base_card


def change_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def change_expert(folder, change):
    key = "model.layers.1.mlp.experts.3.up_proj.weight"
    tensors = {key: x.clone() for key, x in tensors_in(folder).items()}
    tensors[key] = change(tensors[key])
    save_file({key: x for key, x in tensors.items() if x is not None}, folder / "model.safetensors")


FAULTS = {
    "Cannot read": lambda folder: max(folder.glob("*.safetensors")).unlink(),
    "once and whole": lambda folder: change_expert(folder, lambda x: None),
    "floats of shape [20, 32]": lambda folder: change_expert(folder, lambda x: x.T.contiguous()),
    "is F8_E4M3": lambda folder: change_expert(folder, lambda x: x.to(torch.float8_e4m3fn)),
    "not finite": lambda folder: change_expert(folder, lambda x: x * torch.inf),
    "quantised (fp8)": lambda folder: change_json(
        folder / "config.json", lambda config: config.update(quantization_config={"quant_method": "fp8"})
    ),
    "files beside it": lambda folder: change_json(
        folder / "model.safetensors.index.json", lambda index: index["weight_map"].update(x="../x.safetensors")
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_base_is_refused_and_leaves_nothing(message, tmp_path, capsys):
    prepare(tmp_path, "qwen3_moe")
    FAULTS[message](tmp_path / "base")
    assert merge(tmp_path) == 2
    assert message in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"base", "adapter"}
