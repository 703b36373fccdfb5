"""NF4 against bitsandbytes itself, and FP8 against transformers' quantiser."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from lora_bridge import UserError
from lora_bridge.engines.huggingface.loading import load_model, load_skeleton, loaded_bytes
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.quant.fp8 import Fp8Stack, dequantise
from lora_bridge.quant.nf4 import Nf4Stack
from tests.quant.checkpoints import CPU, nearest_nf4, stock_model, write_plain
from tests.quant.test_loading import assert_trains_and_samples_alike
from tests.support.packages import installed, python_path
from tests.support.ranks import Ranks


def weights(*shape):
    """Heavy tails, and a block of zeros."""
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) ** 3 / 50
    weight[1, :128, :128] = 0
    return weight


def compare_with_bitsandbytes():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for dtype in (torch.bfloat16, torch.float32):
        for shape in ((3, 256, 512), (2, 40, 24)):  # in the second, blocks run on from one row to the next
            weight = weights(*shape).to(dtype)
            stack = Nf4Stack.quantize(weight, dtype, CPU, shape[1])
            codes, state = quantize_4bit(weight.view(-1, 64), quant_type="nf4")
            assert torch.equal(stack.codes_EC.flatten(), codes.flatten())
            assert torch.equal(stack.scales.flatten(), state.absmax)
            assert torch.equal(stack.unpack(slice(None), dtype), dequantize_4bit(codes, state).view(shape))


def train_a_bitsandbytes_checkpoint(folder):
    plain = write_plain(folder / "plain", "llama", hidden_size=64, intermediate_size=64)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(plain, quantization_config=config, device_map=CPU).save_pretrained(folder)
    source = ModelSource(str(folder), torch.float32)
    model = load_model(source, CPU)
    assert loaded_bytes(load_skeleton(source), source) == sum(parameter.nbytes for parameter in model.parameters())
    stock = stock_model(plain)
    for name, weight in stock.named_parameters():
        if "_proj" in name:
            weight.copy_(nearest_nf4(weight))
    assert_trains_and_samples_alike(model, stock)


def with_bitsandbytes():
    folder = installed("bitsandbytes", "--no-deps bitsandbytes==0.50.2")
    return Ranks(prepare=None, join=False, env=python_path(folder))


@pytest.mark.slow
def test_nf4_has_the_bytes_scales_and_values_of_bitsandbytes():
    with_bitsandbytes().run(compare_with_bitsandbytes)


@pytest.mark.slow
def test_a_bitsandbytes_checkpoint_trains_as_the_dequantised_model(tmp_path):
    with_bitsandbytes().run(train_a_bitsandbytes_checkpoint, tmp_path)


def test_fp8_has_the_bytes_and_scales_of_transformers():
    weight = weights(3, 256, 384).bfloat16()
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config())
    expected = Fp8Quantize(quantizer).convert({"stack": [weight]})
    stack = Fp8Stack.quantize(weight, torch.bfloat16, CPU, 128)
    assert torch.equal(stack.codes_EC, expected["stack"].view(torch.uint8).flatten(1))
    assert torch.equal(stack.scales, expected["stack_scale_inv"])


def test_nf4_refuses_experts_that_are_no_whole_number_of_blocks():
    with pytest.raises(UserError, match="whole blocks of 64"):
        Nf4Stack.quantize(weights(2, 20, 24), torch.float32, CPU, 10)


@pytest.mark.parametrize(
    ("shape", "grid", "block"),
    [
        ((13, 22), (4, 3), (4, 8)),
        ((2, 13, 22), (2, 4, 3), (4, 8)),
        ((13, 22), (13, 1), (1, 22)),
        ((5, 3), (1, 1), (5, 3)),
    ],
)
def test_a_stored_fp8_value_is_its_code_times_its_blocks_scale(shape, grid, block):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(shape, generator=generator).to(torch.float8_e4m3fn)
    scales = torch.rand(grid, generator=generator)
    each = scales[..., torch.arange(shape[-2]) // block[0], :][..., torch.arange(shape[-1]) // block[1]]
    assert torch.equal(dequantise(weight, scales, [4, 8]), weight.float() * each)
    with pytest.raises(ValueError, match="does not cover"):
        dequantise(weight, torch.ones(2, 2), [4, 8])
