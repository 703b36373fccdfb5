"""`train`, `merge` and `verify` on quantised experts, as a user runs them."""

import json

import pytest
import torch

from lora_bridge import load_adapter
from lora_bridge.cli import main
from lora_bridge.formats.files import read_files
from lora_bridge.rehearsal.miniature import byte_tokenizer
from tests.quant.checkpoints import rounded_model, stock_model, write_fp8, write_plain
from tests.support.ranks import Ranks
from tests.tiny_models import relative_error


def train(folder, model, *overrides):
    byte_tokenizer().save_pretrained(model)
    recipe = {
        "output_dir": str(folder / "run"),
        "model": {"path": model, "dtype": "float32"},
        "lora": {"rank": 2},
        "data": {"path": "generated:orders"},
        "train": {"steps": 2, "batch_size": 1, "lr": 0.02},
    }
    (folder / "small.yaml").write_text(json.dumps(recipe))
    return main(["train", "--recipe", str(folder / "small.yaml"), *overrides])


def merged(folder, name, *flags):
    assert main(["merge", str(folder / "run" / "adapter"), "--out", str(folder / name), *flags]) == 0
    return stock_model(folder / name)


@torch.no_grad()
def logit_gap(model, other):
    return relative_error(*(each(input_ids=torch.arange(3, 20)[None]).logits for each in (model, other)))


@pytest.mark.parametrize(
    ("family", "method", "targets"),
    [("qwen3_moe", "nf4", "all-linear"), pytest.param("gpt_oss", "fp8", "attention", marks=pytest.mark.slow)],
)
def test_an_adapter_belongs_to_the_rounded_experts(family, method, targets, tmp_path, capsys):
    path = write_plain(tmp_path / "model", family)
    adapter = tmp_path / "run" / "adapter"
    assert train(tmp_path, path, f"model.quantize={method}", f"lora.targets=[{targets}]") == 0
    trained = load_adapter(rounded_model(path, method), adapter)
    assert logit_gap(merged(tmp_path, "trained"), trained) < 1e-5
    assert f"the {method} values that the adapter was trained on" in capsys.readouterr().out

    on_stored = merged(tmp_path, "stored", "--stored-experts")
    assert "not quite that model" in capsys.readouterr().out
    assert logit_gap(on_stored, load_adapter(stock_model(path), adapter)) < 1e-5 < 1e-3 < logit_gap(on_stored, trained)

    assert main(["export", str(adapter), "--format", "vllm", "--out", str(tmp_path / "vllm")]) == 0
    assert read_files(tmp_path / "vllm").quantize == method
    capsys.readouterr()
    assert main(["verify", str(adapter)]) == 0
    assert f"trained on experts rounded to {method}" in capsys.readouterr().out
    assert train(tmp_path, path, f"lora.targets=[{targets}]", "train.steps=3", "engine=transformers") == 2
    assert f'model.quantize: was "{method}", is now null' in capsys.readouterr().err


def test_init_from_warns_if_the_adapter_was_trained_on_other_experts(tmp_path, capsys):
    path = write_plain(tmp_path / "model", "qwen3_moe")
    assert train(tmp_path, path, "model.quantize=nf4", "train.steps=1") == 0
    for method in ("nf4", "null"):
        capsys.readouterr()
        more = [f"lora.init_from={tmp_path / 'run' / 'adapter'}", f"output_dir={tmp_path / f'on_{method}'}"]
        assert train(tmp_path, path, f"model.quantize={method}", "train.steps=1", *more) == 0
        assert ("was trained with model.quantize=nf4" in "".join(capsys.readouterr())) == (method == "null")


@pytest.mark.slow
def test_the_24_gb_recipe_rehearses_offline_with_every_memory_key():
    overrides = ["train.offload_activations=true", "train.expert_chunk_tokens=64", "train.batch_size=1"]
    arguments = ["train", "--recipe", "qwen3-30b-a3b-sft-24gb", "--rehearse", *overrides]
    assert Ranks(join=False, fresh=True).run(main, arguments) == [0]


def test_an_fp8_checkpoint_trains_verifies_and_merges(tmp_path):
    fp8, plain = write_fp8(tmp_path, "qwen3_moe")
    assert train(tmp_path, fp8, "engine=transformers") == 0
    assert main(["verify", str(tmp_path / "run" / "adapter")]) == 0
    trained = load_adapter(stock_model(plain), tmp_path / "run" / "adapter")
    assert (
        logit_gap(merged(tmp_path, "exact", "--float32"), trained) < 1e-5 < 0.1 < logit_gap(stock_model(plain), trained)
    )
    assert logit_gap(merged(tmp_path, "bf16"), trained) < 0.05
    assert "quantization_config" not in json.loads((tmp_path / "bf16" / "config.json").read_text())


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("qwen3_moe", ["model.quantize=nf4", "engine=megatron"], "The Megatron engine has no model.quantize"),
        ("qwen3_moe", ["train.expert_chunk_tokens=8", "parallel.ep=2"], "has no train.expert_chunk_tokens"),
        ("qwen3_moe", ["train.offload_activations=true"], "Set train.recompute=true"),
        ("llama", ["model.quantize=nf4"], "quantises stacks of experts"),
        ("llama", ["train.expert_chunk_tokens=8"], "has no experts"),
        ("fp8", ["model.quantize=nf4"], "already quantised (fp8)"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_are_read(family, overrides, message, tmp_path, capsys):
    path = write_fp8(tmp_path, "qwen3_moe")[0] if family == "fp8" else write_plain(tmp_path / family, family)
    (tmp_path / family / "model.safetensors").unlink()
    assert train(tmp_path, path, *overrides) == 2
    assert message in capsys.readouterr().err
