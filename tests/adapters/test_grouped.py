from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lora_bridge import LoraSpec, inject
from lora_bridge.adapters.grouped import TokenGroups, loop_gemm, torch_gemm
from tests.adapters.gemm_cases import CASES, check_gemm
from tests.devices import DEVICES, needs_gpu
from tests.tiny_models import tiny_model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gemm", [torch_gemm, loop_gemm])
def test_gemms_equal_exact_arithmetic(gemm, dtype, device):
    for case in CASES:
        check_gemm(gemm, *case, device, dtype)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.largest = Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls[func.overloadpacket.__name__] += 1
        if not func.is_view:
            self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


def expert_layer(num_experts, device="cpu", **spec):
    sizes = {"num_experts": num_experts, "num_hidden_layers": 1, "moe_intermediate_size": 64, "hidden_size": 128}
    model = tiny_model("qwen3_moe", **sizes).to(device, torch.bfloat16)
    return inject(model, LoraSpec(targets=["experts"], **spec)).model.layers[0].mlp.experts


def run_layer(experts, tokens=12):
    hidden = torch.randn(tokens, 128, device=experts.down_proj.device, dtype=torch.bfloat16, requires_grad=True)
    gates, chosen = torch.rand(tokens, len(experts.down_proj), device=hidden.device).topk(2)
    experts(hidden, chosen, gates).sum().backward()


@pytest.mark.parametrize("rank", [1, 2, 4, 8, 13])
def test_every_rank_is_grouped_with_calls_that_do_not_grow_and_no_host_read(rank):
    def operators(num_experts):
        adapter = expert_layer(num_experts, rank=rank).adapter["gate_up_proj"]
        x = torch.randn(2 * num_experts, 128, dtype=torch.bfloat16, requires_grad=True)
        groups = TokenGroups(torch.arange(2, 2 * num_experts + 1, 2, dtype=torch.int32))
        with Operators() as seen:
            adapter(x, x.detach(), groups).sum().backward()
        assert "counts" not in vars(groups)
        return seen.calls

    few = operators(8)
    assert few == operators(128)
    assert few["_grouped_mm"] == 6
    assert not few.keys() & {"mm", "bmm", "addmm", "_local_scalar_dense", "nonzero"}


def test_no_temporary_is_near_the_size_of_an_expert_stack():
    experts = expert_layer(32, rank=4)
    with Operators() as seen:
        run_layer(experts)
    assert seen.largest <= experts.down_proj.numel() / 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["per_expert", "shared", "shared_outer"])
def test_an_empty_batch_gives_zero_gradients(mode, device):
    experts = expert_layer(4, device, rank=3, experts=mode)
    for parameter in experts.adapter.parameters():
        parameter.data.normal_()
    run_layer(experts, tokens=0)
    for parameter in experts.adapter.parameters():
        assert parameter.dtype == parameter.grad.dtype == torch.float32
        assert not parameter.grad.any()


@pytest.mark.parametrize("backend", [pytest.param(name, marks=needs_gpu) for name in ("triton", "torch")])
def test_on_a_gpu_the_layer_never_waits_for_the_device_and_calls_do_not_grow(backend):
    if torch.cuda.get_device_capability() < (9, 0) or torch.version.hip:
        pytest.skip("here torch's grouped_mm, which the frozen experts use, reads the offsets on the host")
    calls = []
    for num_experts in (8, 128):
        experts = expert_layer(num_experts, "cuda", rank=4, backend=backend)
        run_layer(experts)
        torch.cuda.set_sync_debug_mode("error")
        try:
            with Operators() as seen:
                run_layer(experts)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        calls.append(seen.calls)
    assert calls[0] == calls[1]
