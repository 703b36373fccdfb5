"""Implements TE's matmul kernels in plain torch, accumulating in fp32.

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
    """Does one matmul, and returns its result, the bias gradient, the GELU input and the extra output.

    In a backward pass (`grad`), `bias` is not added. Its presence only asks for the bias gradient.
    """
    if quantizer is not None or gelu or comm_overlap is not None:
        refuse("generic_gemm with quantization, a fused GELU or overlapped communication")
    result = alpha * _matmul(a, transpose_a, b, transpose_b)
    if out is None:
        shape = result.shape if transpose_b else (*b.shape[:-1], result.shape[-1])
        out = a.new_empty(shape, dtype=a.dtype if output_dtype is None else torch_dtype(output_dtype))
    if bias is not None and not grad:
        result += bias.data
    if accumulate:
        result += (1.0 if beta is None else beta) * _as_matrix(out).float()
    _as_matrix(out).copy_(result)
    bias_grad = _as_matrix(b).float().sum(0).to(out.dtype) if bias is not None and grad else None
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
    """Does one matmul per expert. An empty bias means none; with `grad`, the biases receive their gradients."""
    if any(pre_gelu.numel() for pre_gelu in pre_gelu_outs):
        refuse("te_general_grouped_gemm with a fused GELU")
    if single_output:
        outs = list(_as_matrix(outs[0]).split([len(_as_matrix(b)) for b in b_list]))
    for a, b, out, bias in zip(a_list, b_list, outs, biases, strict=True):
        result = _matmul(a, transpose_a, b, transpose_b)
        if bias.numel() and grad:
            bias.data.copy_(_as_matrix(b).float().sum(0))
        elif bias.numel():
            result += bias.data
        if accumulate:
            result += _as_matrix(out)
        _as_matrix(out).copy_(result)
    return biases


def accumulate_weight_gradient(inputs: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    """Adds a weight's gradient to `main_grad`, as Apex's kernel does for Megatron's `gradient_accumulation_fusion`."""
    main_grad.data.add_(_matmul(inputs, False, grad_output, True))


def _as_matrix(tensor: Tensor) -> Tensor:
    """Returns a 2-D view. A strided tensor is an error, since the real kernels take a pointer and would misread it."""
    if not tensor.is_contiguous():
        raise RuntimeError(f"A GEMM was given a tensor that is not contiguous: {tensor.shape}, {tensor.stride()}.")
    return tensor.data.view(tensor.shape[:-1].numel(), tensor.shape[-1])


def _matmul(a: Tensor, transpose_a: bool, b: Tensor, transpose_b: bool) -> Tensor:
    if not (torch.is_tensor(a) and torch.is_tensor(b)):
        refuse("a GEMM on quantized tensors")
    if a.dtype != b.dtype:
        raise RuntimeError(f"A GEMM was given operands of different dtypes: {a.dtype} and {b.dtype}.")
    a, b = _as_matrix(a).float(), _as_matrix(b).float()
    with torch.autocast(a.device.type, enabled=False):
        return (b.T if transpose_b else b) @ (a.T if transpose_a else a)
