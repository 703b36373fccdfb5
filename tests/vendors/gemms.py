"""Asserts that a grouped GEMM is right. Shapes: T tokens; E experts; R rank; I inputs; O outputs."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch

from lora_bridge.adapters.grouped import TokenGroups, loop_gemm
from lora_bridge.ops.backends import select_gemm

CPU = torch.device("cpu")


def te_gemm(dtype=torch.float32):
    return select_gemm("te", CPU, dtype)


@contextlib.contextmanager
def caught_warnings():
    """Yields a list that holds, afterwards, the messages of this project's warnings."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if "/lora_bridge/" in warning.filename]


def operands(counts, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    x_TI = torch.randn(sum(counts), 13, generator=generator).to(dtype)
    weight_EOI = torch.randn(len(counts), 13, 7, generator=generator).to(dtype).mT  # not contiguous
    return x_TI, weight_EOI, TokenGroups.from_counts(counts, CPU)


def assert_equals_loop(gemm, counts=(3, 0, 9, 1, 0), dtype=torch.float32, trains=(True, True), around=None):
    """`trains` says which of the input and the weight need a gradient. `around` wraps the GEMM's forward pass."""
    results = []
    for multiply, context in ((gemm, around), (loop_gemm, None)):
        x_TI, weight_EOI, groups = operands(counts, dtype)
        x_TI.requires_grad_(trains[0]), weight_EOI.requires_grad_(trains[1])
        with context() if context else contextlib.nullcontext():
            y_TO = multiply(x_TI, weight_EOI, groups)
        if any(trains):
            y_TO.backward(torch.linspace(-1, 2, 7, dtype=dtype).expand_as(y_TO))  # a broadcast, as from a sum
        results.append((y_TO, x_TI, x_TI.grad, weight_EOI.grad))
    torch.testing.assert_close(*results)
    if trains[1]:
        assert not results[0][3][[count == 0 for count in counts]].any()


def assert_equals_loop_everywhere(gemm_for):
    for dtype in (torch.bfloat16, torch.float32):
        gemm = gemm_for(dtype)
        for mode in (torch.inference_mode, torch.no_grad):  # first, so that whatever they cache must serve training too
            assert_equals_loop(gemm, dtype=dtype, trains=(False, False), around=mode)
        for counts in ((3, 0, 9, 1, 0), (0, 0, 4), (6,), (0, 0, 0)):
            for trains in ((True, True), (True, False), (False, True), (False, False)):
                assert_equals_loop(gemm, counts, dtype, trains)
    assert_equals_loop(gemm, around=lambda: torch.autocast("cpu", torch.bfloat16))


def assert_trains(gemm):
    """Trains expert LoRA for four steps, two of them recomputed, and compares with each expert's W + s·B·A."""
    counts, scale = (4, 0, 7, 2), 0.5
    groups, owners_T = TokenGroups.from_counts(counts, CPU), torch.arange(4).repeat_interleave(torch.tensor(counts))
    generator = torch.Generator().manual_seed(2)
    x_TI, base_EOI, *start = (
        torch.randn(*s, generator=generator) for s in ((13, 11), (4, 9, 11), (4, 3, 11), (4, 9, 3))
    )

    def factored(a_ERI, b_EOR):
        return gemm(x_TI, base_EOI, groups) + scale * gemm(gemm(x_TI, a_ERI, groups), b_EOR, groups)

    def merged(a_ERI, b_EOR):
        return torch.einsum("ti,toi->to", x_TI, (base_EOI + scale * b_EOR @ a_ERI)[owners_T])

    trained = []
    for forward in (factored, merged):
        factors = [factor.clone().requires_grad_() for factor in start]
        optimizer = torch.optim.SGD(factors, lr=0.05)
        for step in range(4):
            optimizer.zero_grad()
            y_TO = (
                torch.utils.checkpoint.checkpoint(forward, *factors, use_reentrant=False)
                if step % 2
                else forward(*factors)
            )
            y_TO.square().mean().backward()
            optimizer.step()
        trained.append(factors)
    torch.testing.assert_close(*trained)
    assert (trained[0][0] - start[0]).abs().max() > 0.1


@contextlib.contextmanager
def fp8_autocast():
    """Enters TE's FP8 region on a device that claims to support it. The CPU runtime refuses to quantize anything."""
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import Float8CurrentScaling
    from transformer_engine.pytorch.fp8 import FP8GlobalStateManager as manager

    autocast = getattr(te, "autocast", None) or te.fp8_autocast
    recipe = Float8CurrentScaling()
    with (
        mock.patch.object(manager, "is_fp8_available", return_value=(True, "")),
        mock.patch(f"{manager.__module__}.check_recipe_support"),
        autocast(True, False, recipe),
    ):
        yield
        assert manager.is_fp8_enabled()
        assert manager.get_fp8_recipe() is recipe
        assert manager.is_first_fp8_module(), "the adapter took the turn that belongs to the model's first FP8 layer"
        with pytest.raises(Exception, match=r"(?i)quantiz|fp8"):  # so the region would have quantized an ordinary layer
            te.GroupedLinear(1, 16, 16, bias=False, device="cpu")(torch.ones(16, 16), [16])
