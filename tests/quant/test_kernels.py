"""The NF4 and FP8 kernels against fp64 arithmetic: in Triton's interpreter, and on a GPU if there is one."""

import pytest
import torch

from lora_bridge.adapters.grouped import LowRank, TokenGroups
from lora_bridge.engines.huggingface.loading import load_model
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.ops import frozen
from lora_bridge.quant.fp8 import Fp8Stack
from lora_bridge.quant.nf4 import Nf4Stack
from lora_bridge.sampling.protocol import Decoding
from tests.engines.tiny_engines import adapted
from tests.ops.decode_checks import Random, assert_close
from tests.ops.interpreter import INTERPRETER
from tests.ops.test_triton import DEVICES_AND_DTYPES, run_on
from tests.quant.checkpoints import CPU, nearest_nf4, rounded_model, write_plain
from tests.sampling.policies import assert_sampled_from, requests_of, sampler_of
from tests.sampling.recording import record_in_place_of_graphs

pytest.importorskip("triton")
pytestmark = pytest.mark.slow
COUNTS = [5, 0, 11]


def stacks_and_values(draw):
    """Sizes that leave tiles part-filled. The FP8 stack has every finite byte, and blocks that are not square."""
    weight = draw(3, 72, 192).float().cpu()
    yield Nf4Stack.quantize(weight, draw.dtype, draw.device, 72), nearest_nf4(weight).to(draw.device)
    codes = draw.integers(0, 256, 3, 72, 192)
    codes[codes & 127 == 127] = 0
    scales = draw(3, 3, 3).float().abs() / 100
    values = codes.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(24, 1).repeat_interleave(64, 2)
    yield Fp8Stack.of(codes, scales, draw.dtype), values


def check_kernels(device, dtype):
    draw = Random(device, dtype)
    experts = torch.arange(3).repeat_interleave(torch.tensor(COUNTS))
    offsets = TokenGroups.from_counts(COUNTS, draw.device).offsets_E
    x, upstream, hidden = (draw(sum(COUNTS), size) for size in (192, 72, 3))
    b = draw(3, 72, 3).float()
    for stack, values in stacks_and_values(draw):
        assert stack.unpacking.works(draw.device, dtype, stack.block)
        unpacked = stack.unpack(slice(1, 3), dtype)
        assert torch.equal(unpacked, stack._plain_unpack(slice(1, 3), dtype))
        assert_close(unpacked, values[1:].double(), dtype)
        weights = values.double()[experts]
        update = 0.7 * torch.einsum("tr,tor->to", hidden.double(), b.double()[experts])
        forward, backward = (frozen._kernel(x, stack, transposed) for transposed in (False, True))
        expected = torch.einsum("ti,toi->to", x.double(), weights) + update
        assert_close(forward(x, offsets, LowRank(hidden, b, 0.7)), expected, dtype)
        assert_close(backward(upstream, offsets, None), torch.einsum("to,toi->ti", upstream.double(), weights), dtype)


@pytest.mark.parametrize(("device", "dtype"), DEVICES_AND_DTYPES, ids=str)
def test_the_kernels_equal_exact_arithmetic(device, dtype):
    run_on(device, check_kernels, device, dtype)


def check_captured_decoding(folder, method):
    """The gate and up stack goes through the packed GEMM. The down stack's rows are too short, so it is unpacked."""
    path = write_plain(folder, "qwen3_moe", hidden_size=64, num_hidden_layers=1, num_attention_heads=4)
    model = adapted(load_model(ModelSource(path, torch.float32, quantize=method), CPU))
    requests = requests_of((3,), (2,))
    with pytest.MonkeyPatch.context() as patch:
        recordings = record_in_place_of_graphs(patch)
        groups = sampler_of(model).sample(requests, Decoding(4, frozenset()))
    assert sum(recording.num_replays for recording in recordings) >= 3
    assert_sampled_from(adapted(rounded_model(path, method)), requests, groups, 1.0, atol=1e-4)


@pytest.mark.parametrize("method", ["nf4", "fp8"])
def test_decoding_can_be_captured_in_a_graph(method, tmp_path):
    INTERPRETER.run(check_captured_decoding, tmp_path, method)
