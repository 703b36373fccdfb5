"""A rehearsal stores its miniature as the real model is stored, and so takes the real run's way of loading."""

from unittest import mock

import pytest
from safetensors.torch import load_file

from lora_bridge.cli import main
from lora_bridge.rehearsal import rehearse
from tests.support.ranks import HAS_BRIDGE, MEGATRON, TRANSFORMERS, Ranks
from tests.tiny_models import tiny_config

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
ENGINES = [
    "transformers",
    pytest.param("megatron", marks=pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")),
]


def rehearse_and_list_dtypes(*overrides):
    write = rehearse.write_miniature
    dtypes = set()

    def write_and_list(config, folder, **options):
        write(config, folder, **options)
        dtypes.update(str(tensor.dtype) for tensor in load_file(folder / "model.safetensors").values())

    with mock.patch.object(rehearse, "write_miniature", write_and_list):
        return main(["train", "--recipe", "gpt-oss-20b-sft", "--rehearse", "train.batch_size=2", *overrides]), dtypes


def run(engine, *overrides):
    process = Ranks(prepare=MEGATRON if engine == "megatron" else TRANSFORMERS, join=False, fresh=True)
    return process.run(rehearse_and_list_dtypes, f"engine={engine}", *overrides)[0]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_gpt_oss_is_rehearsed_in_mxfp4(engine):
    assert run(engine) == (0, {"torch.float32", "torch.uint8"})


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe"])
def test_an_fp8_model_is_rehearsed_in_fp8(family, engine, tmp_path):
    config = tiny_config(family)
    config.quantization_config = FP8
    config.save_pretrained(tmp_path)
    assert run(engine, f"model.path={tmp_path}") == (0, {"torch.float32", "torch.float8_e4m3fn"})
