"""Expert weights in MXFP4, as gpt-oss ships them.

A block is 32 values in 16 bytes, low nibble first, with one power-of-two scale. Shapes: E experts; O output features;
G blocks a row.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Self

import torch
from torch import Tensor

from lora_bridge.adapters.self_check import compare_with_reference
from lora_bridge.ops.frozen import PackedStack, check_kernel
from lora_bridge.ops.registry import FastPath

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

    @classmethod
    def empty(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Self:
        """Returns an unfilled stack of this [E, O, I] shape."""
        scales_EOG = torch.empty(*shape[:2], shape[2] // 32, dtype=torch.uint8, device=device)
        return cls(scales_EOG.new_empty(*scales_EOG.shape, 16), scales_EOG, dtype)

    def unpack(self, experts: slice, dtype: torch.dtype) -> Tensor:
        unpack = _plain_unpack
        if UNPACKING.works(self.device, dtype):
            from lora_bridge.ops.kernels.mxfp4 import unpack  # type: ignore[no-redef]
        return unpack(self.blocks_EOG16[experts], self.scales_EOG[experts], dtype)

    def kernel(self, dtype: torch.dtype, tile: int, transposed: bool) -> Callable[..., Tensor] | None:
        if not MXFP4_GEMM.works(self.device, dtype, tile, transposed):
            return None
        return _kernel(self.blocks_EOG16, self.scales_EOG, transposed)


def _kernel(blocks_EOG16: Tensor, scales_EOG: Tensor, transposed: bool) -> Callable[..., Tensor]:
    from lora_bridge.ops.kernels.frozen import mxfp4_gemm

    return partial(mxfp4_gemm, blocks_EOG16, scales_EOG, transposed=transposed)


def _plain_unpack(blocks_EOG16: Tensor, scales_EOG: Tensor, dtype: torch.dtype) -> Tensor:
    values = _pairs(blocks_EOG16.device, dtype).index_select(0, blocks_EOG16.flatten().int()).view(dtype)
    scales = torch.exp2(scales_EOG.float() - _SCALE_BIAS).to(dtype)
    return values.view(*scales.shape, 32).mul_(scales.unsqueeze(3)).flatten(2)


@cache
def _pairs(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns each byte's two values, viewed as one integer so that a single look-up fetches both."""
    nibbles = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], dtype=dtype, device=device)
    pairs = torch.stack([nibbles.repeat(16), nibbles.repeat_interleave(16)], dim=1)
    return pairs.view(torch.int32 if dtype.itemsize == 2 else torch.int64).flatten()


def _example(device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns random blocks and scales of three experts for the self-checks, at sizes that leave tiles part-filled."""
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3, 160, 3, 16), dtype=torch.uint8, generator=generator, device="cpu")
    scales = torch.randint(124, 128, (3, 160, 3), dtype=torch.uint8, generator=generator, device="cpu")
    return blocks.to(device), scales.to(device)


def _check_unpacking(device: torch.device, dtype: torch.dtype) -> None:
    from lora_bridge.ops.kernels.mxfp4 import unpack

    packed = _example(device)
    # Unpacking is exact in any dtype, so it gets fp32's tolerance.
    compare_with_reference(
        lambda _: unpack(*packed, dtype), lambda _: _plain_unpack(*packed, dtype), device, torch.float32
    )


def _check_gemm(device: torch.device, dtype: torch.dtype, tile: int = 32, transposed: bool = False) -> None:
    packed = _example(device)
    weight_EOI = _plain_unpack(*packed, dtype)
    check_kernel(_kernel(*packed, transposed), weight_EOI.mT if transposed else weight_EOI, tile)


UNPACKING = FastPath("MXFP4 unpacking", _check_unpacking)
MXFP4_GEMM = FastPath("MXFP4 grouped GEMM", _check_gemm, fallback="experts are unpacked for every use")
