"""Triton kernels. These modules import Triton, so import them only where it can run."""

import os
from importlib.util import find_spec

import torch


def triton_unsupported_reason(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed"
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return "Triton's kernels need a GPU"
    return None


def launching_on(tensor: torch.Tensor) -> torch.cuda.device:
    """Triton launches on the current device, whatever its operands'. In backward, autograd has already set it."""
    return torch.cuda.device(tensor.device if tensor.is_cuda else -1)


def block_size(size: int, largest: int = 2**20) -> int:
    """Rounds `size` up to a power of two, within `largest`. 16 is the least that `tl.dot` takes."""
    return min(largest, max(16, 1 << (size - 1).bit_length()))
