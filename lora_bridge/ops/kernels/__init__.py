"""Triton kernels. These modules import Triton, so import them only where it can run."""

import os
from importlib.util import find_spec

import torch


def triton_unsupported_reason(device: torch.device) -> str | None:
    """Says why Triton cannot run on `device`, or returns None."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return "Triton's kernels need a GPU"
    return None


def launching_on(tensor: torch.Tensor) -> torch.cuda.device:
    """Makes this tensor's device the current one, which is where Triton launches. In backward, autograd has done so."""
    return torch.cuda.device(tensor.device if tensor.is_cuda else -1)


def block_size(size: int, largest: int = 2**20) -> int:
    """Rounds `size` up to a power of two, within `largest`. 16 is the least that `tl.dot` takes."""
    return min(largest, max(16, 1 << (size - 1).bit_length()))


def rows_per_tile(num_rows: int, num_experts: int, dtype: torch.dtype) -> int:
    """Sizes a tile of the frozen GEMM. It holds twice an average expert's rows, so that most weights are read once."""
    return block_size(2 * num_rows // num_experts, 256 // dtype.itemsize)
