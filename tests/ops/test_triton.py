"""Each Triton kernel against exact arithmetic: in the interpreter, and on a GPU if there is one."""

from importlib.util import find_spec

import pytest
import torch

from lora_bridge.adapters.grouped import TokenGroups
from lora_bridge.ops.backends import select_gemm
from tests.adapters.gemm_cases import CASES, TOLERANCES, check_gemm
from tests.devices import needs_gpu
from tests.ops import decode_checks
from tests.ops.expert_checks import ACTIVATIONS, check_activation, check_unpacking
from tests.ops.interpreter import INTERPRETER

pytestmark = [pytest.mark.slow, pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")]
DEVICES = ["cpu", pytest.param("cuda:0", marks=needs_gpu)]
# The interpreter runs on NumPy, which has no bf16.
DEVICES_AND_DTYPES = [
    *(("cpu", dtype) for dtype in (torch.float32, torch.float16)),
    *(pytest.param("cuda:0", dtype, marks=needs_gpu) for dtype in TOLERANCES),
]


def run_on(device, check, *arguments):
    if device == "cpu":
        INTERPRETER.run(check, *arguments)
    else:
        check(*arguments)


def check_adapter_gemm(device, dtype):
    gemm = select_gemm("triton", torch.device(device), dtype)
    for case in CASES if device == "cpu" else [*CASES, ([300, 0, 77] * 5, 80, 200)]:
        check_gemm(gemm, *case, device, dtype)


@pytest.mark.parametrize(("device", "dtype"), DEVICES_AND_DTYPES, ids=str)
@pytest.mark.parametrize("check", [check_adapter_gemm, check_unpacking, *decode_checks.CHECKS])
def test_a_kernel_equals_exact_arithmetic(check, device, dtype):
    run_on(device, check, device, dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ACTIVATIONS)
def test_the_fused_activation_equals_transformers(case, device):
    run_on(device, check_activation, *case, device)


@pytest.mark.parametrize("rank", [pytest.param(16, marks=needs_gpu)])
def test_the_kernels_repeat_bit_for_bit(rank):
    device = torch.device("cuda", 0)
    gemm = select_gemm("triton", device, torch.bfloat16)
    groups = TokenGroups.from_counts([3000, 0, 1, 1095], device)
    x = torch.randn(4096, 2048, device=device, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(4, rank, 2048, device=device, requires_grad=True)
    first, *others = (torch.autograd.grad(gemm(x, weight, groups).sin().sum(), (x, weight)) for _ in range(5))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
