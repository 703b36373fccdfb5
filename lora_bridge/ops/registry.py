"""The registry of fast paths: kernels and shortcuts that are used only after they match their plain version.

A fast path that fails its self-check is never dropped silently: it warns once, with the reason. `lora-bridge doctor`
reports every entry.
"""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch

from lora_bridge.adapters.self_check import WrongResultError, describe
from lora_bridge.errors import UserError
from lora_bridge.ops.kernels import triton_unsupported_reason

# The dtypes that GPU kernels take.
KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

FAST_PATHS: dict[str, "FastPath"] = {}


@dataclass(frozen=True)
class Outcome:
    """What a self-check found. `unusable` means absent or raising; `wrong` means other numbers than the plain code."""

    result: Literal["passed", "unusable", "wrong"]
    problem: str | None = None


def run_check(check: Callable[[], None]) -> Outcome:
    """Runs a self-check, which raises if it fails."""
    try:
        check()
    except torch.OutOfMemoryError:
        raise  # says nothing about the fast path, so it must not be remembered
    except UserError as error:
        return Outcome("unusable", str(error))
    except Exception as error:  # a compiler or a vendor's build can raise anything
        return Outcome("wrong" if isinstance(error, WrongResultError) else "unusable", describe(error))
    return Outcome("passed")


def nvidia_capability(device: torch.device) -> tuple[int, int] | None:
    """Returns the compute capability of an NVIDIA GPU, or None for any other device. ROCm's are called cuda too."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return torch.cuda.get_device_capability(device) if is_nvidia else None


def kernel_unsupported_reason(device: torch.device) -> str | None:
    """Says why our kernels are not used on `device`, or returns None."""
    capability = nvidia_capability(device)
    if capability is not None and capability < (8, 0):
        # They would compile and pass their checks, but with no bf16 tensor cores they spill most of their registers.
        return "our kernels need an Ampere or later card"
    return triton_unsupported_reason(device)


def runs_anywhere(device: torch.device) -> None:
    """Is the `unsupported_reason` of a fast path that needs no particular device."""


@dataclass(eq=False)
class FastPath:
    """One fast path. Creating it registers it.

    `check(device, dtype, *sizes)` raises unless the fast code matches the plain code. A path that can only be checked
    against a loaded model has no `check`, and its user passes one to `accepts`.
    """

    name: str
    check: Callable[..., None] | None = None
    unsupported_reason: Callable[[torch.device], str | None] = kernel_unsupported_reason
    fallback: str = "plain torch does its work"
    _usable: dict[Hashable, bool] = field(default_factory=dict, init=False, repr=False)
    _warned: set[str | None] = field(default_factory=set, init=False, repr=False)

    def __post_init__(self) -> None:
        FAST_PATHS[self.name] = self

    def works(self, device: torch.device, dtype: torch.dtype, *sizes: Hashable) -> bool:
        """Whether to take this path. After the first call with these arguments, this is a look-up."""
        key = (device, dtype, *sizes)
        if key not in self._usable:
            self._usable[key] = dtype in KERNEL_DTYPES and self.accepts(device, partial(self._own_check, *key))
        return self._usable[key]

    def accepts(self, device: torch.device, check: Callable[[], None]) -> bool:
        """Runs `check`, and warns if it fails."""
        outcome = self._run(device, check)
        # That GPU code does not run on other devices is no news.
        is_expected = device.type != "cuda" and self.unsupported_reason(device) is not None
        if outcome.result != "passed" and not is_expected:
            self.warn(outcome.problem)
        return outcome.result == "passed"

    def warn(self, reason: str | None) -> None:
        """Says that this path is not taken, once for each reason."""
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"The fast path '{self.name}' is off, so {self.fallback}: {reason}.", stacklevel=1)

    def report(self, device: torch.device, dtype: torch.dtype) -> Outcome | None:
        """The self-check at typical sizes, with no warning. None if it can run here, and needs a model to check."""
        if self.check is None and not self.unsupported_reason(device):
            return None
        return self._run(device, partial(self._own_check, device, dtype))

    def _own_check(self, *arguments: Hashable) -> None:
        assert self.check is not None
        self.check(*arguments)

    def _run(self, device: torch.device, check: Callable[[], None]) -> Outcome:
        reason = self.unsupported_reason(device)
        return Outcome("unusable", reason) if reason else run_check(check)
