"""Replaces transformers' RMS norms, which are eight operators that keep fp32 copies, by torch's one."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_bridge.adapters.self_check import WrongResultError
from lora_bridge.ops.registry import FastPath, runs_anywhere

RMS_NORM = FastPath("RMS norm", unsupported_reason=runs_anywhere, fallback="the model's own code does its work")


def use_fused_norms(model: Any) -> None:
    """Switches each RMS norm to torch's operator, if that gives the same result."""
    dtype = model.get_input_embeddings().weight.dtype
    for module in model.modules():
        if _looks_plain(module, dtype) and RMS_NORM.accepts(module.weight.device, partial(_check, module)):
            module.forward = partial(_fused, module)


def _fused(norm: Any, hidden_states: Tensor) -> Tensor:
    return F.rms_norm(hidden_states, norm.weight.shape, norm.weight.to(hidden_states.dtype), norm.variance_epsilon)


def _looks_plain(module: Any, dtype: torch.dtype) -> bool:
    weight = getattr(module, "weight", None)
    is_norm = type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")
    return is_norm and weight is not None and weight.dim() == 1 and weight.dtype == dtype


@torch.no_grad()
def _check(norm: Any) -> None:
    """Raises unless torch's fused RMS norm matches `norm`.

    Families differ under one name: some add 1 to the weight, or normalise in groups.
    """
    row = torch.linspace(-1, 2, len(norm.weight), device=norm.weight.device)
    rows = torch.stack([row, row * 1e-3])  # the small one shows where epsilon goes
    if not torch.allclose(norm(rows), _fused(norm, rows), rtol=1e-5, atol=1e-6):
        raise WrongResultError(f"{type(norm).__name__} computes something else")
