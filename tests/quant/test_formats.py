"""NF4 against bitsandbytes itself, and FP8 against transformers' quantiser."""

from types import SimpleNamespace

import pytest
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from lora_bridge import UserError
from lora_bridge.quant.fp8 import Fp8Stack
from lora_bridge.quant.nf4 import Nf4Stack
from tests.quant.checkpoints import CPU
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


@pytest.mark.slow
def test_nf4_has_the_bytes_scales_and_values_of_bitsandbytes():
    folder = installed("bitsandbytes", "--no-deps bitsandbytes==0.50.2")
    Ranks(prepare=None, join=False, env=python_path(folder)).run(compare_with_bitsandbytes)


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
