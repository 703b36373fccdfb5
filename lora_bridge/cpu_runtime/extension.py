"""Builds Python modules that replace two compiled extensions: TE's, and Apex's for accumulating weight gradients."""

from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lora_bridge.cpu_runtime import enums, gemm, norms, optimizer, rope
from lora_bridge.cpu_runtime.missing import placeholder

_TE_KERNELS: dict[str, Callable[..., Any]] = {
    "generic_gemm": gemm.generic_gemm,
    "te_general_grouped_gemm": gemm.grouped_gemm,
    "layernorm_fwd": norms.layernorm_forward,
    "layernorm_bwd": norms.layernorm_backward,
    "rmsnorm_fwd": norms.rmsnorm_forward,
    "rmsnorm_bwd": norms.rmsnorm_backward,
    "fused_rope_forward": rope.forward,
    "fused_rope_backward": rope.backward,
    "multi_tensor_adam": optimizer.adam,
    "multi_tensor_l2norm": optimizer.l2_norm,
    "multi_tensor_scale": optimizer.scale,
    "multi_tensor_scale_tensor": optimizer.scale,
    "get_num_cublas_streams": lambda: 1,
    "get_cublasLt_version": lambda: 120800,
    "get_cudnn_version": lambda: 91500,
}

_APEX_KERNELS: dict[str, Callable[..., Any]] = {
    "wgrad_gemm_accum_fp16": gemm.accumulate_weight_gradient,
    "wgrad_gemm_accum_fp32": gemm.accumulate_weight_gradient,
}


def stand_in_modules() -> dict[str, ModuleType]:
    """Returns the replacement modules by name, to be put in `sys.modules`."""
    modules = _module("transformer_engine_torch", _TE_KERNELS), _module("fused_weight_gradient_mlp_cuda", _APEX_KERNELS)
    return {module.__name__: module for module in modules}


def _module(module_name: str, kernels: dict[str, Callable[..., Any]]) -> ModuleType:
    """Builds a module that has `kernels`, and gives an enum or a placeholder for any other name."""
    module = ModuleType(module_name)

    def other_name(name: str) -> Any:
        make = enums.open_enum if enums.is_enum_name(name) else placeholder
        return vars(module).setdefault(name, make(module_name, name))

    # TE's `cpp_extensions` star-imports the extension, and its own code reads the enums through that copy too.
    exported = [*kernels, "DType", "FP8BwdTensors", "FP8FwdTensors", "CommOverlapType"]
    vars(module).update(kernels, __all__=exported, __getattr__=other_name, __spec__=ModuleSpec(module_name, None))
    return module
