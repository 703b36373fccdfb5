"""The dtype that matmuls run in."""

from functools import cache

import torch


@cache
def matmul_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Returns `dtype`, or fp32 on a CPU without instructions for it, where torch emulates it up to 200 times slower."""
    if device.type != "cpu":
        return dtype
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return torch.float32
    if dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported():
        return torch.float32
    return dtype
