"""transformers spells RMS normalisation as eight operators that keep fp32 copies. torch has one fused operator."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def use_fused_norms(model: Any) -> None:
    dtype = model.get_input_embeddings().weight.dtype
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm") and _is_plain(module, dtype):
            module.forward = partial(_fused, module)


def _fused(norm: Any, hidden_states: Tensor) -> Tensor:
    return F.rms_norm(hidden_states, norm.weight.shape, norm.weight.to(hidden_states.dtype), norm.variance_epsilon)


@torch.no_grad()
def _is_plain(norm: Any, dtype: torch.dtype) -> bool:
    """By trying it, since families differ under one name: some add 1 to the weight, or normalise in groups."""
    weight = getattr(norm, "weight", None)
    if weight is None or weight.dim() != 1 or weight.dtype != dtype or not hasattr(norm, "variance_epsilon"):
        return False
    row = torch.linspace(-1, 2, len(weight), device=weight.device)
    rows = torch.stack([row, row * 1e-3])  # the small one shows where epsilon goes
    return torch.allclose(norm(rows), _fused(norm, rows), rtol=1e-5, atol=1e-6)
