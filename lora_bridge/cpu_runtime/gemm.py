"""TE's matrix products, accumulated in fp32.

TE follows cuBLAS, which is column-major: in torch's terms the result is `op(B) @ op(A)`. Results are written through
`.data`, since a kernel's write does not count as an in-place operation for autograd.
"""

from typing import Any

import torch
from torch import Tensor

from lora_bridge.cpu_runtime.enums import torch_dtype
from lora_bridge.cpu_runtime.missing import refuse


def generic_gemm(
    a: Tensor,
    transpose_a: bool,
    b: Tensor,
    transpose_b: bool,
    out: Tensor | None,
    quantizer: Any,
    output_dtype: int | None,
    bias: Tensor | None,
    bias_type: int,
    gelu: bool,
    gelu_in: Tensor | None,
    grad: bool,
    workspace: Tensor,
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    comm_overlap: Any = None,
    comm_type: Any = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
    alpha: float = 1.0,
    beta: float | None = None,
) -> list[Tensor | None]:
    """Returns the product, the bias gradient, the GELU input and the extra output. With `grad`, `bias` is a switch."""
    if quantizer is not None or gelu or comm_overlap is not None:
        refuse("generic_gemm with quantization, a fused GELU or overlapped communication")
    product = alpha * _product(a, transpose_a, b, transpose_b)
    if out is None:
        shape = product.shape if transpose_b else (*b.shape[:-1], product.shape[-1])
        out = torch.empty(shape, dtype=a.dtype if output_dtype is None else torch_dtype(output_dtype))
    if bias is not None and not grad:
        product += bias.data
    if accumulate:
        product += (1.0 if beta is None else beta) * _matrix(out).float()
    _matrix(out).copy_(product)
    bias_grad = _matrix(b).float().sum(0).to(out.dtype) if bias is not None and grad else None
    return [out, bias_grad, None, extra_output]


def grouped_gemm(
    a_list: list[Tensor],
    transpose_a: bool,
    b_list: list[Tensor],
    transpose_b: bool,
    outs: list[Tensor],
    output_dtype: int,
    m_splits: list[int],
    biases: list[Tensor],
    bias_type: int,
    single_output: bool,
    pre_gelu_outs: list[Tensor],
    grad: bool,
    workspaces: list[Tensor],
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    math_sm_count: int,
) -> list[Tensor]:
    """One product per expert. An empty bias means none; with `grad`, the biases receive their gradients."""
    if any(pre_gelu.numel() for pre_gelu in pre_gelu_outs):
        refuse("te_general_grouped_gemm with a fused GELU")
    if single_output:
        outs = list(_matrix(outs[0]).split([len(_matrix(b)) for b in b_list]))
    for a, b, out, bias in zip(a_list, b_list, outs, biases, strict=True):
        product = _product(a, transpose_a, b, transpose_b)
        if bias.numel() and grad:
            bias.data.copy_(_matrix(b).float().sum(0))
        elif bias.numel():
            product += bias.data
        if accumulate:
            product += _matrix(out)
        _matrix(out).copy_(product)
    return biases


def accumulate_weight_gradient(inputs: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    """Apex's kernel behind `gradient_accumulation_fusion` in Megatron's own linear layers."""
    main_grad.data.add_(_product(inputs, False, grad_output, True))


def _matrix(tensor: Tensor) -> Tensor:
    """A 2-D view. The real kernels take a bare pointer and would misread a strided tensor, so that is an error."""
    if not tensor.is_contiguous():
        raise RuntimeError(f"A GEMM was given a tensor that is not contiguous: {tensor.shape}, {tensor.stride()}.")
    return tensor.data.view(tensor.shape[:-1].numel(), tensor.shape[-1])


def _product(a: Tensor, transpose_a: bool, b: Tensor, transpose_b: bool) -> Tensor:
    if not (torch.is_tensor(a) and torch.is_tensor(b)):
        refuse("a GEMM on quantized tensors")
    if a.dtype != b.dtype:
        raise RuntimeError(f"A GEMM was given operands of different dtypes: {a.dtype} and {b.dtype}.")
    a, b = _matrix(a).float(), _matrix(b).float()
    with torch.autocast("cpu", enabled=False):
        return (b.T if transpose_b else b) @ (a.T if transpose_a else a)
