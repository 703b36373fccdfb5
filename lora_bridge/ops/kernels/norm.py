"""A residual add and the RMS normalisation after it, in one launch. It has no backward pass.

Shapes: T tokens; H hidden.
"""

import triton
import triton.language as tl
from torch import Tensor

from lora_bridge.ops.kernels import block_size, launching_on


def add_rms_norm(residual_TH: Tensor, update_TH: Tensor, weight_H: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns `residual + update` and its RMS norm, in one launch."""
    num_rows, width = residual_TH.shape
    sum_TH, normed_TH = (residual_TH.new_empty(num_rows, width) for _ in range(2))
    with launching_on(residual_TH):
        add_norm_kernel[(num_rows,)](
            residual_TH.contiguous(), update_TH.contiguous(), weight_H, sum_TH, normed_TH, eps, width, block_size(width)
        )
    return sum_TH, normed_TH


@triton.jit
def add_norm_kernel(residual_TH, update_TH, weight_H, sum_TH, normed_TH, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    features = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + features
    inside = features < WIDTH
    residual = tl.load(residual_TH + at, mask=inside, other=0.0)
    update = tl.load(update_TH + at, mask=inside, other=0.0)
    rounded = (residual.to(tl.float32) + update.to(tl.float32)).to(residual.dtype)
    tl.store(sum_TH + at, rounded, mask=inside)
    total = rounded.to(tl.float32)
    weight = tl.load(weight_H + features, mask=inside, other=0.0).to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(total * total, 0) / WIDTH + eps) * weight
    tl.store(normed_TH + at, normed.to(residual.dtype), mask=inside)
