"""Compares an expert product with the loop on a tiny input, forward and backward.

Shapes: T tokens; E experts; I input features; O output features.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch
from torch import Tensor

from lora_bridge.adapters.grouped import GroupedProduct, TokenGroups, loop_product

_COUNTS = (5, 0, 11, 1, 0)
_IN_FEATURES, _OUT_FEATURES = 24, 8
# Sums of 24 products of integers up to 3 stay below 256, so they are exact even in bf16 and need no tolerance.
_LARGEST = 3


class WrongResultError(RuntimeError):
    """A product ran, and gave other numbers than the loop."""


def check_product(product: GroupedProduct, device: torch.device, dtype: torch.dtype) -> None:
    """Raises `WrongResultError`, or whatever `product` raises. The caller's modes and random state are untouched."""
    # This may be called in the middle of a forward pass. Grad mode, inference mode, autocast, saved-tensor hooks and
    # dispatch modes all belong to a thread, so a new thread neither sees them nor is seen by them.
    with ThreadPoolExecutor(max_workers=1) as thread:
        thread.submit(_compare, product, device, dtype).result()


def describe(error: BaseException) -> str:
    """The gist of an error from a vendor's code, on one line."""
    message = " ".join(str(error).split())[:300].rstrip(".")
    return message if isinstance(error, WrongResultError) else f"{type(error).__name__}: {message}"


def _compare(product: GroupedProduct, device: torch.device, dtype: torch.dtype) -> None:
    with ExitStack() as stack:
        # During recomputation the thread that waits for this one is the device's autograd worker.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if device.type not in ("cpu", "meta"):
            stack.enter_context(torch.accelerator.device_index(device.index))
        expected = _results(loop_product, torch.device("cpu"), torch.float32)
        for name, result in _results(product, device, dtype).items():
            if result.dtype != dtype or not torch.equal(result.cpu().float(), expected[name]):
                raise WrongResultError(f"its {name} differs from the loop's")


def _results(product: GroupedProduct, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randint(-_LARGEST, _LARGEST + 1, shape, generator=generator, device="cpu").to(device, dtype)

    x_TI = draw(sum(_COUNTS), _IN_FEATURES).requires_grad_()
    weight_EOI = draw(len(_COUNTS), _OUT_FEATURES, _IN_FEATURES).requires_grad_()
    groups = TokenGroups.from_counts(_COUNTS, device)
    y_TO = product(x_TI, weight_EOI, groups)
    grad_TI, grad_EOI = torch.autograd.grad(y_TO, (x_TI, weight_EOI), draw(*y_TO.shape))
    with torch.no_grad():
        inferred_TO = product(x_TI, weight_EOI, groups)
    return {
        "output": y_TO.detach(),
        "input gradient": grad_TI,
        "weight gradient": grad_EOI,
        "output without gradients": inferred_TO,
    }
