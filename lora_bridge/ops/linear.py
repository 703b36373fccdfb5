"""A linear layer's matmul, arranged for the few rows of a decode step on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_ROWS = 64


def is_cpu_fp32(weight_OI: Tensor) -> bool:
    return weight_OI.is_cpu and weight_OI.dtype == torch.float32


def linear(x: Tensor, weight_OI: Tensor, bias_O: Tensor | None) -> Tensor:
    """Computes `F.linear`. With few rows in fp32, a CPU's BLAS is up to twice as fast when the weight comes first."""
    if not is_cpu_fp32(weight_OI) or x.shape[:-1].numel() > _FEW_ROWS:
        return F.linear(x, weight_OI, bias_O)
    y_TO = (weight_OI @ x.reshape(-1, x.shape[-1]).T).T.contiguous()
    return (y_TO if bias_O is None else y_TO.add_(bias_O)).view(*x.shape[:-1], len(weight_OI))
