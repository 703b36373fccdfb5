"""A small gpt-oss checkpoint in the on-disk MXFP4 format. transformers' own dequantisation is the oracle."""

import json

import pytest
import torch
from safetensors.torch import save_file

from lora_bridge import LoraSpec, UserError, inject
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.huggingface.loading import load_model
from lora_bridge.engines.protocol import EngineSettings, ModelSource
from lora_bridge.ops import frozen
from tests.devices import DEVICES
from tests.engines.tiny_engines import adapted, gradients, joined
from tests.tiny_models import ragged_samples, relative_error, sft_loss, tiny_model, worst_error


def write_checkpoint(folder, without=None):
    model, generator = tiny_model("gpt_oss", hidden_size=64, intermediate_size=96), torch.Generator().manual_seed(0)
    tensors = {}
    for name, value in model.state_dict().items():
        if value.dim() == 3:
            shape = (len(value), value.shape[2], value.shape[1] // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
            tensors[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8, generator=generator)
        else:
            tensors[name] = value.bfloat16()
    tensors.pop(without, None)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = model.config.to_dict() | {
        "quantization_config": {"quant_method": "mxfp4"},
        "architectures": ["GptOssForCausalLM"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_experts_train_as_the_dequantised_ones(dtype, device, tmp_path, monkeypatch):
    monkeypatch.setattr(frozen, "_UNPACKED_ELEMENTS", dict.fromkeys(("cpu", "other"), 3 * 64 * 96))
    path = write_checkpoint(tmp_path)
    packed = load_model(ModelSource(path, dtype), torch.device(device))
    plain = load_model(ModelSource(path, dtype, keep_packed=False), torch.device("cpu")).to(device)
    for parameter in plain.parameters():  # transformers dequantises to bf16, whatever dtype is asked for
        parameter.data = parameter.data.to(dtype)
    ours, theirs = (model.model.layers[1].mlp.experts.gate_up_proj for model in (packed, plain))
    assert torch.equal(ours.unpack(slice(None), dtype), theirs.mT)
    assert sum(buffer.nbytes for buffer in ours.buffers()) < 0.3 * 2 * theirs.numel()

    spec = LoraSpec(rank=3, alpha=5)
    engines = [TransformersEngine(adapted(model, spec), EngineSettings(eps=1e-5)) for model in (packed, plain)]
    for step in range(3):
        samples = ragged_samples(4, seed=step)
        scores = [joined(engine.forward_backward(samples, sft_loss(samples)).scores) for engine in engines]
        assert relative_error(*scores) < 1e-6
        assert worst_error(gradients(packed), gradients(plain)) < 1e-4
        for engine in engines:
            engine.optim_step(1e-2)


def test_backward_keeps_no_unpacked_weights(tmp_path):
    model = inject(
        load_model(ModelSource(write_checkpoint(tmp_path), torch.float32), torch.device("cpu")), LoraSpec(rank=2)
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape[-2:]) or x, lambda x: x):
        model.model.layers[0].mlp(torch.randn(1, 3, 64, requires_grad=True))
    assert saved
    assert not [shape for shape in saved if len(shape) == 2 and min(shape) >= 64]


@pytest.mark.parametrize("key", ["model.layers.0.mlp.experts.down_proj_scales", "model.norm.weight"])
def test_a_missing_tensor_is_named(key, tmp_path):
    with pytest.raises(UserError, match=key.removesuffix("_scales")):
        load_model(ModelSource(write_checkpoint(tmp_path, without=key), torch.float32), torch.device("cpu"))
