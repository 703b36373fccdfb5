"""Compares a fast implementation with the plain one on a tiny input, forward and backward.

Shapes: T tokens; E experts; I input features; O output features.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import Tensor

from lora_bridge.adapters.grouped import GroupedGemm, TokenGroups, loop_gemm

_COUNTS = (5, 0, 11, 1, 0)
_IN_FEATURES, _OUT_FEATURES = 24, 8
# Sums of 24 products of integers up to 3 stay below 256, so they are exact even in bf16 and need no tolerance.
_LARGEST = 3

_Result = TypeVar("_Result")
# Given a function that draws random inputs by shape, computes from them.
_Trial = Callable[[Callable[..., Tensor]], Tensor]


class WrongResultError(RuntimeError):
    """A fast implementation ran, and gave other numbers than the plain one."""


def check_gemm(gemm: GroupedGemm, device: torch.device, dtype: torch.dtype) -> None:
    """Raises unless `gemm` gives exactly the loop's results. The caller's modes and random state are untouched."""
    _in_isolation(lambda: _compare(gemm, device, dtype), device)


def compare_with_reference(fast: _Trial, plain: _Trial, device: torch.device, dtype: torch.dtype) -> None:
    """Raises `WrongResultError` unless the results, and any gradients, agree to `dtype`'s rounding."""

    def compare() -> None:
        for ours, expected in zip(_with_gradients(fast, device), _with_gradients(plain, device), strict=True):
            if not (ours - expected).norm() <= tolerance(dtype) * expected.norm():
                error = float((ours - expected).detach().norm() / expected.detach().norm())
                raise WrongResultError(f"its result differs from the plain code's by {error:.1e}")

    _in_isolation(compare, device)


def tolerance(dtype: torch.dtype) -> float:
    """The relative error that a self-check allows."""
    return 2e-2 if dtype.itemsize == 2 else 1e-5


def describe(error: BaseException) -> str:
    """Returns the gist of an error from a vendor's code, on one line."""
    message = " ".join(str(error).split())[:300].rstrip(".")
    return message if isinstance(error, WrongResultError) else f"{type(error).__name__}: {message}"


def _in_isolation(work: Callable[[], _Result], device: torch.device) -> _Result:
    def run() -> _Result:
        with ExitStack() as stack:
            # During recomputation the thread that waits for this one is the device's autograd worker.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if device.type not in ("cpu", "meta"):
                stack.enter_context(torch.accelerator.device_index(device.index))
            return work()

    # This may be called in the middle of a forward pass. Grad mode, inference mode, autocast, saved-tensor hooks and
    # dispatch modes all belong to a thread, so a new thread neither sees them nor is seen by them.
    with ThreadPoolExecutor(max_workers=1) as thread:
        return thread.submit(run).result()


def _with_gradients(trial: _Trial, device: torch.device) -> list[Tensor]:
    generator, drawn = torch.Generator().manual_seed(0), []

    def draw(*shape: int) -> Tensor:
        drawn.append(torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(device))
        return drawn[-1].requires_grad_()

    result = trial(draw).float()
    if not result.requires_grad:
        return [result]
    inputs = drawn.copy()
    return [result, *torch.autograd.grad(result, inputs, draw(*result.shape), materialize_grads=True)]


def _compare(gemm: GroupedGemm, device: torch.device, dtype: torch.dtype) -> None:
    expected = _results(loop_gemm, torch.device("cpu"), torch.float32)
    for name, result in _results(gemm, device, dtype).items():
        if result.dtype != dtype or not torch.equal(result.cpu().float(), expected[name]):
            raise WrongResultError(f"its {name} differs from the loop's")


def _results(gemm: GroupedGemm, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randint(-_LARGEST, _LARGEST + 1, shape, generator=generator, device="cpu").to(device, dtype)

    x_TI = draw(sum(_COUNTS), _IN_FEATURES).requires_grad_()
    weight_EOI = draw(len(_COUNTS), _OUT_FEATURES, _IN_FEATURES).requires_grad_()
    groups = TokenGroups.from_counts(_COUNTS, device)
    y_TO = gemm(x_TI, weight_EOI, groups)
    grad_TI, grad_EOI = torch.autograd.grad(y_TO, (x_TI, weight_EOI), draw(*y_TO.shape))
    with torch.no_grad():
        inferred_TO = gemm(x_TI, weight_EOI, groups)
    return {
        "output": y_TO.detach(),
        "input gradient": grad_TI,
        "weight gradient": grad_EOI,
        "output without gradients": inferred_TO,
    }
