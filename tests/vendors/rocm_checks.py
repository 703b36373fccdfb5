"""Injects hipBLASLt's missing algorithm under real Transformer Engine modules, at Qwen2.5-0.5B's QKV shape."""

import contextlib
import itertools
import logging
from unittest import mock

import pytest
import torch

from lora_bridge.vendors import install_rocm_fallback

_IN_FEATURES, _OUT_FEATURES = 896, 1152
_NO_ALGORITHM = "/src/rocm_gemm.cu:1 in function hipblaslt_gemm: Unable to find any suitable algorithms"
_BIAS, _IS_BACKWARD = 7, 11


def check_dense_gradients_survive_the_fault():
    for kind, main_grad in itertools.product(("Linear", "LayerNormLinear"), (False, True)):
        assert _faults_while_matching_healthy_gradients(kind, main_grad) == 1  # in two batches of different lengths


def check_grouped_gradients_survive_the_fault():
    for main_grad in (False, True):
        assert _faults_while_matching_healthy_gradients("GroupedLinear", main_grad) == 0


def check_other_errors_pass_through():
    with _rocm("HIP out of memory") as faults:
        install_rocm_fallback()
        for _ in range(2):
            with pytest.raises(RuntimeError, match="out of memory"):
                _gradients("Linear", main_grad=False)
        assert len(faults) == 2


def check_the_error_passes_through_when_the_bias_is_not_its_cause():
    for kind in ("Linear", "GroupedLinear"):
        with _rocm(_NO_ALGORITHM, only_with_bias=False):
            install_rocm_fallback()
            with pytest.raises(RuntimeError, match="suitable algorithms"):
                _gradients(kind, main_grad=True)


def check_installing_is_idempotent_and_only_for_rocm():
    import transformer_engine_torch as extension

    def gemms():
        return extension.generic_gemm, extension.te_general_grouped_gemm

    original = gemms()
    assert install_rocm_fallback() is False
    assert gemms() == original
    with _rocm(_NO_ALGORITHM):
        assert install_rocm_fallback() is True
        installed = gemms()
        assert install_rocm_fallback() is True
        assert gemms() == installed


def _faults_while_matching_healthy_gradients(kind, main_grad):
    healthy = _gradients(kind, main_grad)
    with _rocm(_NO_ALGORITHM) as faults:
        with pytest.raises(RuntimeError, match="suitable algorithms"):
            _gradients(kind, main_grad)
        faults.clear()
        assert install_rocm_fallback()
        with mock.patch.object(logging.getLogger("lora_bridge.vendors.rocm"), "warning") as warning:
            torch.testing.assert_close(_gradients(kind, main_grad), healthy, rtol=0, atol=0)
    assert warning.call_count == len(faults)
    assert healthy["bias0" if kind == "GroupedLinear" else "bias"].any()
    return len(faults)


@contextlib.contextmanager
def _rocm(message, only_with_bias=True):
    """Makes torch look like a ROCm build whose backward GEMMs raise `message`. Yields the faults so far."""
    import transformer_engine_torch as extension

    dense, grouped, faults = extension.generic_gemm, extension.te_general_grouped_gemm, []

    def fault():
        faults.append(RuntimeError(message))
        return faults[-1]

    def faulty_dense(*args, **kwargs):
        if args[_IS_BACKWARD] and (args[_BIAS] is not None or not only_with_bias):
            raise fault()
        return dense(*args, **kwargs)

    def faulty_grouped(*args):
        if args[_IS_BACKWARD] and (args[_BIAS][0].numel() or not only_with_bias):
            if args[_BIAS][0].numel():  # the first expert is done by the time that a later one fails
                grouped(*(argument[:1] if isinstance(argument, list | tuple) else argument for argument in args))
            raise fault()
        return grouped(*args)

    with (
        mock.patch.object(torch.version, "hip", "7.0"),
        mock.patch.multiple(extension, generic_gemm=faulty_dense, te_general_grouped_gemm=faulty_grouped),
    ):
        yield faults


def _gradients(kind, main_grad):
    """Returns each parameter's gradient, added up over two batches in bf16."""
    import transformer_engine.pytorch as te

    generator = torch.Generator().manual_seed(0)
    grouped = kind == "GroupedLinear"
    sizes = (*([3] if grouped else []), _IN_FEATURES, _OUT_FEATURES)
    options = {"params_dtype": torch.bfloat16, "device": "cpu", "fuse_wgrad_accumulation": main_grad}
    layer = getattr(te, kind)(*sizes, bias=True, init_method=lambda weight: weight.data.fill_(0.01), **options)
    for name, parameter in layer.named_parameters():
        if main_grad and name.startswith("weight"):
            parameter.main_grad = torch.zeros(parameter.shape)
    for length in (5, 8):
        x = torch.randn(length, 3, _IN_FEATURES, generator=generator).bfloat16().requires_grad_()
        y = layer(x.flatten(0, 1), [length, 0, 2 * length]) if grouped else layer(x)
        y.backward(torch.randn(y.shape, generator=generator).bfloat16())
    return {name: getattr(parameter, "main_grad", parameter.grad) for name, parameter in layer.named_parameters()}
