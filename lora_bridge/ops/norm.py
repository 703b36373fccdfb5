"""A residual add with the RMS normalisation after it, for decoding. Shapes: T tokens; H hidden."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_bridge.adapters.self_check import compare_with_reference
from lora_bridge.ops.registry import FastPath


def add_rms_norm(residual_TH: Tensor, update_TH: Tensor, weight_H: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns `residual + update` and its RMS norm, from one kernel if that works here."""
    if not ADD_RMS_NORM.works(residual_TH.device, residual_TH.dtype):
        return plain_add_rms_norm(residual_TH, update_TH, weight_H, eps)
    from lora_bridge.ops.kernels import norm

    return norm.add_rms_norm(residual_TH, update_TH, weight_H, eps)


def plain_add_rms_norm(residual_TH: Tensor, update_TH: Tensor, weight_H: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    sum_TH = residual_TH + update_TH
    return sum_TH, F.rms_norm(sum_TH, weight_H.shape, weight_H, eps)


def _check(device: torch.device, dtype: torch.dtype) -> None:
    from lora_bridge.ops.kernels import norm

    def run(function: Callable[..., tuple[Tensor, Tensor]], draw: Callable[..., Tensor]) -> Tensor:
        inputs = (draw(*shape).detach().to(dtype) for shape in ((3, 45), (3, 45), (45,)))
        return torch.cat(function(*inputs, 0.5))

    compare_with_reference(partial(run, norm.add_rms_norm), partial(run, plain_add_rms_norm), device, dtype)


ADD_RMS_NORM = FastPath("residual add and norm", _check)
