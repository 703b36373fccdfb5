"""Choosing a backend. Transformer Engine cannot be imported in this process."""

import contextlib
import importlib.machinery
import random
import subprocess
import sys
import types
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lora_bridge.adapters.grouped import loop_gemm, torch_gemm
from lora_bridge.errors import UserError
from lora_bridge.ops import backends
from lora_bridge.ops.backends import auto_order, choose_backend, select_gemm
from lora_bridge.vendors import install_rocm_fallback, te_gemm
from tests.support.ranks import ROOT
from tests.vendors.gemms import CPU, assert_equals_loop, caught_warnings


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    def forget():
        for remembered in (select_gemm, choose_backend, backends.try_backend):
            remembered.cache_clear()

    monkeypatch.setitem(sys.modules, "transformer_engine", None)
    forget()
    yield
    forget()


@pytest.fixture
def replace_torch_gemm(monkeypatch):
    return partial(monkeypatch.setattr, backends, "torch_gemm")


@pytest.mark.parametrize(
    ("device", "dtype", "order"),
    [
        ("cpu", torch.float32, ["torch", "loop"]),
        ("cuda", torch.bfloat16, ["triton", "torch", "te", "loop"]),
        ("cuda", torch.float64, ["loop"]),
        ("xpu", torch.bfloat16, ["torch", "loop"]),
    ],
)
def test_auto_follows_the_documented_order(device, dtype, order):
    assert auto_order(torch.device(device), dtype) == order


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_auto_on_a_cpu(dtype):
    with caught_warnings() as messages:
        assert select_gemm("auto", CPU, dtype) is (loop_gemm if dtype == torch.float64 else torch_gemm)
    assert not messages


def _raises(x, weight, groups):
    raise RuntimeError("no kernel image\nis available")


def _wrong_output(x, weight, groups):
    return loop_gemm(x, weight.roll(1, 0), groups)


def _wrong_input_gradient(x, weight, groups):
    return loop_gemm(2 * x - x.detach(), weight, groups)


def _garbage_for_idle_experts(x, weight, groups):
    idle = weight[groups.counts.index(0)].sum()
    return loop_gemm(x, weight, groups) + (idle - idle.detach())


def _wrong_without_gradients(x, weight, groups):
    return loop_gemm(x, weight, groups) * torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (_raises, "RuntimeError: no kernel image is available"),
        (_wrong_output, "its output differs"),
        (_wrong_input_gradient, "its input gradient differs"),
        (_garbage_for_idle_experts, "its weight gradient differs"),
        (_wrong_without_gradients, "its output without gradients differs"),
    ],
)
def test_a_broken_backend_is_passed_over_by_auto_and_refused_by_name(replace_torch_gemm, broken, reason):
    replace_torch_gemm(broken)
    with caught_warnings() as messages:
        for _ in range(2):
            assert select_gemm("auto", CPU, torch.bfloat16) is loop_gemm
    (warning,) = messages
    name, reasons = choose_backend("auto", CPU, torch.bfloat16)
    assert name == "loop"
    assert reason in reasons[1]
    assert reason in warning
    with pytest.raises(UserError, match=reason):
        select_gemm("torch", CPU, torch.bfloat16)


@pytest.mark.parametrize(
    ("backend", "dtype", "reason"),
    [("te", torch.float32, "Transformer Engine (is not installed|fails to import)"), ("torch", torch.float64, "dtype")],
)
def test_a_named_backend_that_cannot_run_is_an_error(backend, dtype, reason):
    with pytest.raises(UserError, match=f"{reason}.*lora.backend"):
        select_gemm(backend, CPU, dtype)


def test_compiled_te_kernels_are_never_given_cpu_tensors(monkeypatch):
    loader = importlib.machinery.ExtensionFileLoader("transformer_engine_torch", "transformer_engine_torch.so")
    extension = types.SimpleNamespace(__spec__=importlib.machinery.ModuleSpec(loader.name, loader))
    monkeypatch.setitem(sys.modules, loader.name, extension)
    monkeypatch.setattr(te_gemm, "import_grouped_linear", lambda: None)
    with pytest.raises(UserError, match="need a GPU"):
        select_gemm("te", CPU, torch.float32)


def test_the_self_check_runs_once(replace_torch_gemm):
    calls = []
    replace_torch_gemm(lambda *operands: calls.append(None) or loop_gemm(*operands))
    select_gemm("auto", CPU, torch.float32)
    after_first = len(calls)
    select_gemm("auto", CPU, torch.float32), select_gemm("torch", CPU, torch.float32)
    assert len(calls) == after_first > 0


def test_running_out_of_memory_is_not_held_against_a_backend(replace_torch_gemm):
    def exhausted(*operands):
        raise torch.OutOfMemoryError

    replace_torch_gemm(exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        select_gemm("auto", CPU, torch.float32)
    replace_torch_gemm(torch_gemm)
    assert select_gemm("auto", CPU, torch.float32) is torch_gemm


@pytest.mark.parametrize("backend", ["auto", "loop"])
@pytest.mark.parametrize(
    "mode",
    [
        contextlib.nullcontext,
        torch.no_grad,
        torch.inference_mode,
        partial(torch.autocast, "cpu", torch.bfloat16),
        partial(torch.device, "meta"),
    ],
)
def test_the_first_choice_works_in_any_mode_and_disturbs_nothing(backend, mode):
    def state():
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        return *modes, torch.autograd.is_multithreading_enabled(), torch.get_rng_state().tolist(), random.getstate()

    with mode():
        before = state()
        assert choose_backend(backend, CPU, torch.float32).name == ("torch" if backend == "auto" else "loop")
        assert state() == before


def test_the_first_choice_is_hidden_from_dispatch_modes():
    with FlopCounterMode(display=False) as counter:
        select_gemm("loop", CPU, torch.float32)
    assert counter.get_total_flops() == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_first_choice_can_be_made_inside_a_checkpoint(reentrant):
    def product(*operands):
        return select_gemm("auto", CPU, torch.float32)(*operands)

    assert_equals_loop(lambda *operands: checkpoint(product, *operands, use_reentrant=reentrant))
    assert choose_backend("auto", CPU, torch.float32).name == "torch"


def test_the_rocm_fallback_is_not_in_force_without_te(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert install_rocm_fallback() is False


def test_te_and_megatron_are_imported_only_when_needed(tmp_path):
    for package in ("transformer_engine", "megatron"):
        (tmp_path / f"{package}.py").write_text("import os; os._exit(3)")
    code = (
        f"import sys, torch; sys.path.insert(0, {str(tmp_path)!r})\n"
        "from lora_bridge.ops import backends\n"
        "from lora_bridge.vendors import install_rocm_fallback\n"
        "torch.version.hip = None\n"
        "print(install_rocm_fallback(), backends.choose_backend('auto', torch.device('cpu'), torch.float32).name)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False torch\n"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_first_choice_can_be_made_on_a_gpus_autograd_thread():
    device, names = torch.device("cuda", 0), []
    random_state = torch.cuda.get_rng_state(device)
    x = torch.ones(1, device=device, requires_grad=True)
    x.register_hook(lambda grad: names.append(choose_backend("auto", device, torch.bfloat16).name))
    (2 * x).sum().backward()
    assert names == ["triton"]
    assert torch.equal(torch.cuda.get_rng_state(device), random_state)
