"""`python -m tests.ops.without_gpu interpret|compile`. Triton picks its mode when it is imported."""

import sys

import torch

from lora_bridge.ops import triton_gemm
from lora_bridge.ops.backends import select_gemm
from tests.adapters.gemm_cases import CASES, check_gemm
from tests.ops.checks import ACTIVATIONS, check_activation, check_unpacking


def interpret():
    for dtype in (torch.float32, torch.float16):  # the interpreter runs on NumPy, which has no bf16
        product = select_gemm("triton", torch.device("cpu"), dtype)
        for case in CASES:
            check_gemm(product, *case, "cpu", dtype)
            print("agrees")
    for case in ACTIVATIONS:
        check_activation(*case, "cpu")
        print("agrees")
    check_unpacking("cpu", torch.float32)
    print("agrees")


def compile_ahead():
    import triton
    from triton.backends.compiler import GPUTarget

    from lora_bridge.ops.kernels import gating, mxfp4
    from lora_bridge.ops.kernels import grouped as kernels

    gemm_types = {"x_TI": "*bf16", "weight_EOI": "*fp32", "add_TO": "*bf16", "y_TO": "*bf16", "offsets_E": "*i32"}
    gradient_types = {"grad_TO": "*bf16", "x_TI": "*bf16", "grad_EOI": "*fp32", "offsets_E": "*i32"}
    programs = [
        (
            kernels.gemm_kernel,
            gemm_types,
            {**triton_gemm.gemm_constants(128, 4, 1536, False, 2), "HAS_ADD": True},
        ),
        (
            kernels.gemm_kernel,
            gemm_types,
            {**triton_gemm.gemm_constants(128, 1536, 4, True, 2), "HAS_ADD": False},
        ),
        (kernels.weight_gradient_kernel, gradient_types, triton_gemm.gradient_constants(2048, 16, 2)),
    ]
    unpack_types = {"packed": "*u8", "scales": "*u8", "values": "*bf16", "count": "i32"}
    programs.append((mxfp4.unpack_kernel, unpack_types, {"BLOCKS": mxfp4.BLOCKS_AT_ONCE}))
    for form in (gating.Gating(True, 1.702, 7.0, 1.0), gating.Gating(False, 1.0, torch.inf, 0.0)):
        for kernel in (gating.forward_kernel, gating.backward_kernel):
            constants = gating.constants(form, 2880) | ({} if form.interleaved else {"bias_EO": None})
            programs.append((kernel, dict.fromkeys(kernel.arg_names, "*bf16") | {"expert_T": "*i64"}, constants))
    for target in (("cuda", 80, 32), ("cuda", 90, 32), ("hip", "gfx942", 64), ("hip", "gfx950", 64)):
        for kernel, types, constants in programs:
            source = triton.compiler.ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants)
            compiled = triton.compile(source, target=GPUTarget(*target))
            assert compiled.asm["cubin" if target[0] == "cuda" else "hsaco"].startswith(b"\x7fELF")
            assert compiled.metadata.shared <= 64 * 1024  # the least of these chips has
            print("compiled")


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_ahead}[sys.argv[1]]()
