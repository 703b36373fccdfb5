"""Implements TE's LayerNorm and RMSNorm kernels in plain torch, in fp32. T: tokens, H: the normalized width."""

from typing import Any

from torch import Tensor

from lora_bridge.cpu_runtime.enums import torch_dtype
from lora_bridge.cpu_runtime.missing import refuse


def layernorm_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    out: Tensor | None,
    quantizer: Any,
    output_dtype: int,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> list[Tensor | None]:
    """Returns the output, the mean and the reciprocal standard deviation."""
    mean_T = _rows(x).mean(-1)
    y_TH, rstd_T = _normalize(_rows(x) - mean_T[:, None], weight, eps, zero_centered_gamma)
    return [_output(y_TH if bias is None else y_TH + bias.data, x, out, quantizer, output_dtype), mean_T, rstd_T]


def rmsnorm_forward(
    x: Tensor,
    weight: Tensor,
    eps: float,
    out: Tensor | None,
    quantizer: Any,
    output_dtype: int,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> list[Tensor | None]:
    y_TH, rstd_T = _normalize(_rows(x), weight, eps, zero_centered_gamma)
    return [_output(y_TH, x, out, quantizer, output_dtype), None, rstd_T]


def layernorm_backward(
    dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor, sm_margin: int, zero_centered_gamma: bool
) -> list[Tensor]:
    """Returns the gradients of the input, the weight and the bias."""
    dx_TH, dweight_H = _gradients(_rows(dy), _rows(x) - mean.reshape(-1, 1), rstd, weight, zero_centered_gamma)
    dx_TH -= dx_TH.mean(-1, keepdim=True)
    return [dx_TH.to(x.dtype).view(x.shape), dweight_H, _rows(dy).sum(0).to(weight.dtype)]


def rmsnorm_backward(
    dy: Tensor, x: Tensor, rstd: Tensor, weight: Tensor, sm_margin: int, zero_centered_gamma: bool
) -> list[Tensor]:
    dx_TH, dweight_H = _gradients(_rows(dy), _rows(x), rstd, weight, zero_centered_gamma)
    return [dx_TH.to(x.dtype).view(x.shape), dweight_H]


def _rows(x: Tensor) -> Tensor:
    return x.data.reshape(x.shape[:-1].numel(), x.shape[-1]).float()


def _gain(weight: Tensor, zero_centered_gamma: bool) -> Tensor:
    return weight.data.float() + float(zero_centered_gamma)


def _normalize(x_TH: Tensor, weight: Tensor, eps: float, zero_centered_gamma: bool) -> tuple[Tensor, Tensor]:
    rstd_T = (x_TH.square().mean(-1) + eps).rsqrt()
    return x_TH * rstd_T[:, None] * _gain(weight, zero_centered_gamma), rstd_T


def _gradients(
    dy_TH: Tensor, x_TH: Tensor, rstd: Tensor, weight: Tensor, zero_centered_gamma: bool
) -> tuple[Tensor, Tensor]:
    unit_TH = x_TH * rstd.reshape(-1, 1)
    dunit_TH = dy_TH * _gain(weight, zero_centered_gamma)
    dx_TH = (dunit_TH - unit_TH * (dunit_TH * unit_TH).mean(-1, keepdim=True)) * rstd.reshape(-1, 1)
    return dx_TH, (dy_TH * unit_TH).sum(0).to(weight.dtype)


def _output(y_TH: Tensor, x: Tensor, out: Tensor | None, quantizer: Any, output_dtype: int) -> Tensor:
    if quantizer is not None:
        refuse("a norm with quantized output")
    if out is None:
        out = x.new_empty(x.shape, dtype=torch_dtype(output_dtype))
    out.data.copy_(y_TH.view(out.shape))
    return out
