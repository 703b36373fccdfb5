"""What a rank reads, holds and ends up with when it loads a checkpoint on Megatron."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lora_bridge.engines.protocol import ModelSource
from lora_bridge.rehearsal.miniature import write_miniature
from lora_bridge.rehearsal.quantising import load_dequantised
from tests.support.ranks import HAS_BRIDGE, MEGATRON, Ranks
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")

MXFP4 = {"quant_method": "mxfp4"}
FP8 = {"quant_method": "fp8", "weight_block_size": [8, 8], "activation_scheme": "dynamic"}
QUANTISED = {"mxfp4": ("gpt_oss", MXFP4, {}), "fp8": ("qwen3_moe", FP8, {"moe_intermediate_size": 24})}


def run(function, *args, ranks=1, **options):
    return Ranks(ranks, prepare=MEGATRON).run(f"tests.engines.megatron.loading_checks:{function}", *args, **options)


def write(folder, family, quantisation=None, **sizes):
    config = tiny_model(family, **sizes).config
    if quantisation:
        config.quantization_config = quantisation
    write_miniature(config, folder)
    return folder


def rewrite(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.slow
def test_an_mxfp4_gpt_oss_at_ep4_peaks_at_its_own_share_and_one_layer(tmp_path):
    layers, experts, width = 4, 16, 128
    sizes = {"num_hidden_layers": layers, "num_local_experts": experts, "hidden_size": width}
    write(tmp_path, "gpt_oss", MXFP4, intermediate_size=width, **sizes)
    one_layer = experts * 3 * width * width * 2
    stored = load_file(tmp_path / "model.safetensors")
    for rank in run("measure", tmp_path, ep=4, ranks=4):
        print({"own": rank["own"], "peak": rank["peak"], "one layer": one_layer})
        assert rank["own"] <= rank["peak"] <= rank["own"] + one_layer
        assert rank["read"] == {key: value.nbytes // (4 if ".experts." in key else 1) for key, value in stored.items()}
    for rank in run("measure", tmp_path, ep=4, with_bridges_loop=True, ranks=4):  # The count can see the fault.
        assert rank["peak"] > rank["own"] + layers * one_layer


def test_a_pipeline_stage_reads_only_its_own_layers(tmp_path):
    first, second = run("measure", write(tmp_path, "gpt_oss", MXFP4), pp=2, ranks=2)
    assert all(key.startswith(("model.layers.0.", "model.embed_tokens.")) for key in first["read"])
    assert all(key.startswith(("model.layers.1.", "model.norm.", "lm_head.")) for key in second["read"])


def with_dequantised_copy(folder, family, quantisation, sizes):
    quantised = write(folder / "quantised", family, quantisation, **sizes)
    assert any(tensor.itemsize == 1 for tensor in load_file(quantised / "model.safetensors").values())
    plain = tiny_model(family, **sizes)
    plain.load_state_dict(load_dequantised(ModelSource(str(quantised), torch.float32)).state_dict())
    plain.save_pretrained(folder / "plain")
    return quantised, folder / "plain"


@pytest.mark.parametrize("name", QUANTISED)
def test_a_quantised_checkpoint_loads_as_transformers_dequantises_it(name, tmp_path):
    assert run("differences", *with_dequantised_copy(tmp_path, *QUANTISED[name]), tp=2, ep=2, ranks=2) == [[], []]


def test_fp8_with_a_scale_for_each_row_loads_and_without_a_scale_is_refused(tmp_path):
    key = "model.layers.0.self_attn.k_proj.weight"
    weight = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)
    scale = torch.linspace(0.1, 0.9, 32)[:, None]
    plain, quantised = (write(tmp_path / name, "qwen3") for name in ("plain", "quantised"))
    rewrite(plain, lambda tensors: tensors.update({key: weight.float() * scale}))
    rewrite(quantised, lambda tensors: tensors.update({key: weight}))
    assert f"{key} is torch.float8_e4m3fn, in a quantised format" in run("refusal", quantised)[0]
    rewrite(quantised, lambda tensors: tensors.update({f"{key}_scale": scale}))
    assert run("differences", quantised, plain) == [[]]


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("model.norm.weight", None, "model.norm.weight"),
        ("model.layers.1.mlp.experts.down_proj_scales", None, "down_proj_scales"),
        ("model.layers.1.mlp.experts.down_proj_bias", lambda bias: bias[:3], "has 3 experts, fewer than"),
        ("model.norm.weight", lambda weight: weight[:1], "gives the shape [1]"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_refused(key, change, message, tmp_path):
    write(tmp_path, "gpt_oss", MXFP4)
    rewrite(tmp_path, lambda tensors: tensors.update({key: change(tensors[key])}) if change else tensors.pop(key))
    assert message in run("refusal", tmp_path)[0]


def test_only_the_files_of_the_index_are_downloaded_and_a_cut_one_is_named(tmp_path):
    repository = tmp_path / "repository"
    AutoModelForCausalLM.from_config(tiny_model("qwen3").config).save_pretrained(repository, max_shard_size="50KB")
    needed = {path.name for path in repository.iterdir()}
    shard = min(repository.glob("*.safetensors"))
    (repository / "original").mkdir()
    for copy in ("original/model.safetensors", "consolidated.safetensors"):
        shutil.copy(shard, repository / copy)
    assert run("downloaded", repository, tmp_path / "cache") == [needed]
    shard.write_bytes(shard.read_bytes()[:-100])
    assert f"{shard.name} is damaged" in run("refusal", repository)[0]
