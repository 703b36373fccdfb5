from importlib.util import find_spec

import pytest
import torch

from lora_bridge.adapters.grouped import TokenGroups
from lora_bridge.ops.backends import select_gemm
from tests.adapters.gemm_cases import CASES, TOLERANCES, check_gemm
from tests.devices import needs_gpu
from tests.launch import launch
from tests.ops.checks import ACTIVATIONS, check_activation, check_unpacking

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
WITHOUT_GPU = "tests.ops.without_gpu"


def test_the_kernels_equal_exact_arithmetic_in_the_interpreter():
    output = launch(WITHOUT_GPU, "interpret", ranks=1, env={"TRITON_INTERPRET": "1"})
    assert output.count("agrees") == 2 * len(CASES) + len(ACTIVATIONS) + 1


def test_the_kernels_compile_for_nvidia_and_amd():
    assert launch(WITHOUT_GPU, "compile", ranks=1).count("compiled") == 4 * 8


@pytest.mark.parametrize("dtype", [pytest.param(dtype, marks=needs_gpu) for dtype in TOLERANCES])
def test_the_kernels_equal_exact_arithmetic_on_a_gpu(dtype):
    product = select_gemm("triton", torch.device("cuda", 0), dtype)
    for case in [*CASES, ([300, 0, 77] * 5, 80, 200)]:
        check_gemm(product, *case, "cuda", dtype)


@pytest.mark.parametrize("case", [pytest.param(case, marks=needs_gpu) for case in ACTIVATIONS])
def test_the_fused_activation_equals_transformers_on_a_gpu(case):
    check_activation(*case, "cuda")


@pytest.mark.parametrize("dtype", [pytest.param(dtype, marks=needs_gpu) for dtype in (torch.float32, torch.bfloat16)])
def test_unpacking_equals_transformers_on_a_gpu(dtype):
    check_unpacking("cuda", dtype)


@pytest.mark.parametrize("rank", [pytest.param(16, marks=needs_gpu)])
def test_the_kernels_repeat_bit_for_bit(rank):
    device = torch.device("cuda", 0)
    product = select_gemm("triton", device, torch.bfloat16)
    groups = TokenGroups.from_counts([3000, 0, 1, 1095], device)
    x = torch.randn(4096, 2048, device=device, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(4, rank, 2048, device=device, requires_grad=True)
    first, *others = (torch.autograd.grad(product(x, weight, groups).sin().sum(), (x, weight)) for _ in range(5))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
