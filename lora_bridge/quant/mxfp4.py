"""Expert weights in MXFP4, as gpt-oss ships them.

A block is 32 values in 16 bytes, low nibble first, with one power-of-two scale. Shapes: E experts; O output features;
G blocks a row.
"""

from functools import cache

import torch
from torch import Tensor

from lora_bridge.ops.frozen import PackedStack

# E2M1: the three low bits index these, and the high bit is the sign.
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SCALE_BIAS = 127


class Mxfp4Stack(PackedStack):
    blocks_EOG16: Tensor
    scales_EOG: Tensor

    def __init__(self, blocks_EOG16: Tensor, scales_EOG: Tensor, dtype: torch.dtype) -> None:
        super().__init__(torch.Size((*scales_EOG.shape[:2], scales_EOG.shape[2] * 32)), dtype)
        self.register_buffer("blocks_EOG16", blocks_EOG16)
        self.register_buffer("scales_EOG", scales_EOG)

    def unpack(self, experts: slice, dtype: torch.dtype) -> Tensor:
        blocks = self.blocks_EOG16[experts]
        values = _pairs(blocks.device, dtype).index_select(0, blocks.flatten().int()).view(dtype)
        scales = torch.exp2(self.scales_EOG[experts].float() - _SCALE_BIAS).to(dtype)
        return values.view(*scales.shape, 32).mul_(scales.unsqueeze(3)).flatten(2)


@cache
def _pairs(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Each byte's two values, viewed as one integer so that a single look-up fetches both."""
    nibbles = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], dtype=dtype, device=device)
    pairs = torch.stack([nibbles.repeat(16), nibbles.repeat_interleave(16)], dim=1)
    return pairs.view(torch.int32 if dtype.itemsize == 2 else torch.int64).flatten()
