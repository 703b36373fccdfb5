"""Works round hipBLASLt having no algorithm for some weight-gradient GEMMs that also compute the bias gradient.

This can go once ROCm's Transformer Engine (TE) sums the bias gradient itself wherever hipBLASLt cannot.

Shapes: O output features.
"""

import logging
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

_NO_ALGORITHM = "Unable to find any suitable algorithms"

# TE passes these by position. Both GEMMs start alike; in a weight gradient, A is the input and B the output's gradient.
_INPUT, _TRANSPOSE_INPUT, _GRAD_OUTPUT, _TRANSPOSE_GRAD_OUTPUT, _OUT = range(5)
_DENSE_OUT_DTYPE, _BIAS, _IS_BACKWARD = 6, 7, 11

_logger = logging.getLogger(__name__)


def install_rocm_fallback() -> bool:
    """On ROCm, makes TE's backward survive "Unable to find any suitable algorithms" in a fused bias gradient.

    Returns whether the fallback is in force: False on other platforms, where nothing is imported or changed, and
    without a working TE. Calling it again changes nothing.
    """
    if torch.version.hip is None:
        return False
    try:
        import_module("transformer_engine.pytorch")  # loads the extension
        extension: Any = import_module("transformer_engine_torch")
        dense, grouped = extension.generic_gemm, extension.te_general_grouped_gemm
    except Exception as error:  # without TE's GEMMs there is no fault either
        _logger.info("The hipBLASLt fallback is not installed, since Transformer Engine does not load: %s", error)
        return False
    if not isinstance(dense, _DenseGemm):
        extension.generic_gemm = _DenseGemm(dense)
    if not isinstance(grouped, _GroupedGemm):
        extension.te_general_grouped_gemm = _GroupedGemm(grouped)
    return True


class _DenseGemm:
    """Wraps TE's dense GEMM. If hipBLASLt cannot fuse the bias gradient, it retries without and sums that itself.

    The retry is safe, since hipBLASLt fails while it searches for an algorithm, before it writes anything.
    """

    def __init__(self, gemm: Callable[..., Any]) -> None:
        self._gemm = gemm
        self._without_algorithm: set[tuple[Any, ...]] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _is_weight_gradient(args) or args[_BIAS] is None or not _is_unquantized(args[_GRAD_OUTPUT]):
            return self._gemm(*args, **kwargs)
        # The number of tokens is left out, or each new batch length would fail once more.
        out_dtype = args[_DENSE_OUT_DTYPE] if args[_OUT] is None else args[_OUT].dtype
        shape = args[_GRAD_OUTPUT].shape[-1], args[_INPUT].shape[-1], args[_GRAD_OUTPUT].dtype, out_dtype
        # A retry would repeat communication that is overlapped with the GEMM, so such a call is never fused.
        if shape in self._without_algorithm or kwargs.get("comm_overlap") is not None:
            return self._unfused(args, kwargs)
        try:
            return self._gemm(*args, **kwargs)
        except RuntimeError as error:
            if _NO_ALGORITHM not in str(error):
                raise
        result = self._unfused(args, kwargs)
        self._without_algorithm.add(shape)
        _logger.warning("hipBLASLt cannot fuse the bias gradient of a %d x %d weight. It is summed apart.", *shape[:2])
        return result

    def _unfused(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        out, _, *rest = self._gemm(*_with_bias(args, None), **kwargs)
        return [out, _bias_gradient(args[_GRAD_OUTPUT]).to(out.dtype), *rest]


class _GroupedGemm:
    """Wraps TE's grouped GEMM so that bias gradients are always summed separately.

    It cannot try the fused form first: when one expert fails, those before it have already added to `main_grad`, and a
    retry would add again.
    """

    def __init__(self, gemm: Callable[..., Any]) -> None:
        self._gemm = gemm

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Here the biases are the buffers for their gradients, and empty ones mean no bias.
        fused = _is_weight_gradient(args) and any(bias.numel() for bias in args[_BIAS])
        if not fused or not all(map(_is_unquantized, args[_GRAD_OUTPUT])):
            return self._gemm(*args, **kwargs)
        bias_gradients = args[_BIAS]
        self._gemm(*_with_bias(args, [bias_gradients[0].new_empty(0)] * len(bias_gradients)), **kwargs)
        for gradient_O, grad_output in zip(bias_gradients, args[_GRAD_OUTPUT], strict=True):
            gradient_O.copy_(_bias_gradient(grad_output))
        return bias_gradients


def _is_weight_gradient(args: tuple[Any, ...]) -> bool:
    if len(args) <= _IS_BACKWARD:
        return False
    return bool(args[_IS_BACKWARD] and args[_TRANSPOSE_GRAD_OUTPUT] and not args[_TRANSPOSE_INPUT])


def _is_unquantized(tensor: Any) -> bool:
    """Tells whether this is a plain tensor. TE's quantized ones are subclasses, or not tensors at all.

    Those need no fallback, since TE sums their bias gradient before it quantizes.
    """
    return type(tensor) is Tensor


def _with_bias(args: tuple[Any, ...], bias: Any) -> tuple[Any, ...]:
    return *args[:_BIAS], bias, *args[_BIAS + 1 :]


def _bias_gradient(grad_output: Tensor) -> Tensor:
    """Sums over all axes but the last. Newer builds pass [sequence, batch, O], and older ones [tokens, O]."""
    return grad_output.sum(tuple(range(grad_output.dim() - 1)), dtype=torch.float32)
