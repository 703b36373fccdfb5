"""Choosing the backend of the adapters' grouped GEMM. Each is checked once against the loop, then remembered."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch

from lora_bridge.adapters.grouped import GroupedGemm, loop_gemm, torch_gemm
from lora_bridge.adapters.self_check import check_gemm
from lora_bridge.errors import UserError
from lora_bridge.ops.registry import KERNEL_DTYPES, Outcome, run_check
from lora_bridge.ops.triton_gemm import load_triton_gemm
from lora_bridge.spec import Backend
from lora_bridge.vendors.te_gemm import load_te_gemm


@dataclass(frozen=True)
class _Candidate:
    """Describes one grouped GEMM backend: its dtypes, and the devices on which `auto` may pick it. None means all.

    `load` raises if the backend is absent.
    """

    load: Callable[[torch.device, torch.dtype], GroupedGemm]
    dtypes: tuple[torch.dtype, ...] | None = None
    auto_devices: tuple[str, ...] | None = None

    def takes(self, dtype: torch.dtype) -> bool:
        return self.dtypes is None or dtype in self.dtypes


# In the order that `auto` tries them. To torch, a ROCm device is "cuda" too.
_BACKENDS = {
    "triton": _Candidate(load_triton_gemm, KERNEL_DTYPES, auto_devices=("cuda",)),
    "torch": _Candidate(lambda device, dtype: torch_gemm, KERNEL_DTYPES),
    "te": _Candidate(load_te_gemm, KERNEL_DTYPES, auto_devices=("cuda",)),
    "loop": _Candidate(lambda device, dtype: loop_gemm),
}


class BackendChoice(NamedTuple):
    name: str
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.name} ({'; '.join(self.reasons)})"


class Trial(NamedTuple):
    """A backend's self-check, with its `gemm` if it passed."""

    outcome: Outcome
    gemm: GroupedGemm | None = None


@cache
def select_gemm(backend: Backend, device: torch.device, dtype: torch.dtype) -> GroupedGemm:
    """Returns the grouped GEMM that `choose_backend` names. After the first call this is a look-up."""
    gemm = try_backend(choose_backend(backend, device, dtype).name, device, dtype).gemm
    assert gemm is not None
    return gemm


@cache
def choose_backend(backend: Backend, device: torch.device, dtype: torch.dtype) -> BackendChoice:
    """Says which backend runs, and why. One that was asked for by name and cannot run is a `UserError`."""
    where = f"{str(dtype).removeprefix('torch.')} on {device.type}"
    if backend == "auto":
        return _choose_automatically(device, dtype, where)
    if problem := try_backend(backend, device, dtype).outcome.problem:
        raise UserError(f"The {backend!r} backend cannot run in {where}: {problem}. Set lora.backend to 'auto'.")
    return BackendChoice(backend, ("asked for by name", "passed its self-check"))


def auto_order(device: torch.device, dtype: torch.dtype) -> list[str]:
    return [
        name
        for name, candidate in _BACKENDS.items()
        if candidate.takes(dtype) and (candidate.auto_devices is None or device.type in candidate.auto_devices)
    ]


def try_every_backend(device: torch.device, dtype: torch.dtype) -> dict[str, Trial]:
    return {name: try_backend(name, device, dtype) for name in _BACKENDS}


@cache
def try_backend(name: str, device: torch.device, dtype: torch.dtype) -> Trial:
    candidate = _BACKENDS[name]
    if not candidate.takes(dtype):
        return Trial(Outcome("unusable", "it has no kernel for this dtype"))
    load = cache(partial(candidate.load, device, dtype))
    outcome = run_check(lambda: check_gemm(load(), device, dtype))
    return Trial(outcome, load() if outcome.result == "passed" else None)


def _choose_automatically(device: torch.device, dtype: torch.dtype, where: str) -> BackendChoice:
    order = auto_order(device, dtype)
    refusals: list[str] = []
    for name in order:
        if problem := try_backend(name, device, dtype).outcome.problem:
            refusals.append(f"{name} cannot run: {problem}")
            continue
        reasons = (f"auto's order for {where} is {', '.join(order)}", *refusals, f"{name} passed its self-check")
        choice = BackendChoice(name, reasons)
        if refusals:
            warnings.warn(f"Expert adapters fall back to the backend {choice}.", stacklevel=1)
        return choice
    raise UserError(f"No expert backend runs in {where}: {'; '.join(refusals)}. Choose another dtype or device.")
