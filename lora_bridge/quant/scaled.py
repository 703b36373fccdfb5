"""Expert weights stored as codes with one fp32 scale for each block, which is what NF4 and FP8 have in common.

A value is its code's level times its block's scale, in fp32, rounded once to the dtype that is asked for.
Shapes: E experts; O output features; I input features; C bytes of codes in one expert.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from lora_bridge.adapters.self_check import compare_with_reference
from lora_bridge.ops.frozen import PackedStack, check_kernel
from lora_bridge.ops.registry import FastPath

# The kernels read a scale for each run of this many values in a row.
_KERNEL_RUN = 32


class ScaledStack(PackedStack):
    """A stack in a format that weights can be quantised to. `block` is the rows and columns that share a scale."""

    unpacking: ClassVar[FastPath]
    gemm: ClassVar[FastPath]
    codes_EC: Tensor
    scales: Tensor

    def __init__(
        self, shape: torch.Size, dtype: torch.dtype, codes_EC: Tensor, scales: Tensor, block: tuple[int, int]
    ) -> None:
        super().__init__(shape, dtype)
        self.block = block
        self.register_buffer("codes_EC", codes_EC)
        self.register_buffer("scales", scales)

    @classmethod
    @abstractmethod
    def empty(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device, part_rows: int) -> Self:
        """Returns an unfilled stack. No block spans two parts of `part_rows` rows, such as the gate and up halves."""

    @classmethod
    def quantize(cls, weight_EOI: Tensor, dtype: torch.dtype, device: torch.device, part_rows: int) -> Self:
        """Returns the stack on `device`. It goes an expert at a time, so that temporaries stay small."""
        stack = cls.empty(weight_EOI.shape, dtype, device, part_rows)
        for weight_OI, codes_C, scales in zip(weight_EOI, stack.codes_EC, stack.scales, strict=True):
            stack._encode(weight_OI.to(device).float().contiguous(), codes_C, scales)
        return stack

    def unpack(self, experts: slice, dtype: torch.dtype) -> Tensor:
        if self._fits_kernels and self.unpacking.works(self.device, dtype, self.block):
            return self._unpack_with_kernel(experts, dtype)
        return self._plain_unpack(experts, dtype)

    def kernel(self, dtype: torch.dtype, tile: int, transposed: bool) -> Callable[..., Tensor] | None:
        if self._fits_kernels and self.gemm.works(self.device, dtype, self.block, tile, transposed):
            return self._gemm_kernel(transposed)
        return None

    def kernel_levels(self) -> Tensor | None:
        """Returns the table in which the kernels look up 4-bit codes, or None if the codes are FP8 numbers."""
        return None

    @abstractmethod
    def _encode(self, weight_OI: Tensor, codes_C: Tensor, scales: Tensor) -> None:
        """Fills one expert's codes and scales from its fp32 weight."""

    @abstractmethod
    def _decode(self, codes_C: Tensor, scales: Tensor, out_OI: Tensor) -> None:
        """Writes one expert's fp32 values to `out_OI`."""

    @property
    def _fits_kernels(self) -> bool:
        return self.block[1] % _KERNEL_RUN == 0 and self.shape[2] % self.block[1] == 0

    def _plain_unpack(self, experts: slice, dtype: torch.dtype) -> Tensor:
        """Decodes an expert at a time, so that a CPU scales the values while they are still in its cache."""
        codes_EC = self.codes_EC[experts]
        values_EOI = codes_EC.new_empty(len(codes_EC), *self.shape[1:], dtype=dtype)
        wide_OI = None if dtype == torch.float32 else codes_EC.new_empty(self.shape[1:], dtype=torch.float32)
        for codes_C, scales, values_OI in zip(codes_EC, self.scales[experts], values_EOI, strict=True):
            self._decode(codes_C, scales, values_OI if wide_OI is None else wide_OI)
            if wide_OI is not None:
                values_OI.copy_(wide_OI)
        return values_EOI

    def _unpack_with_kernel(self, experts: slice, dtype: torch.dtype) -> Tensor:
        from lora_bridge.ops.kernels.scaled import unpack

        packed = (self.codes_EC[experts], self.scales[experts], self.kernel_levels())
        return unpack(*packed, self.shape[1:], self.block, dtype)

    def _gemm_kernel(self, transposed: bool) -> Callable[..., Tensor]:
        from lora_bridge.ops.kernels.frozen import scaled_gemm

        packed = (self.codes_EC, self.scales, self.kernel_levels())
        return partial(scaled_gemm, *packed, self.shape[1:], self.block, transposed=transposed)


# Builds a random stack of three experts for the self-checks, with the given block or else the format's usual one.
Example = Callable[[torch.device, torch.dtype, tuple[int, int] | None], ScaledStack]


def check_unpacking(
    example: Example, device: torch.device, dtype: torch.dtype, block: tuple[int, int] | None = None
) -> None:
    """Raises unless the unpacking kernel gives the plain code's values."""
    stack = example(device, dtype, block)
    compare_with_reference(
        lambda _: stack._unpack_with_kernel(slice(None), dtype),
        lambda _: stack._plain_unpack(slice(None), dtype),
        device,
        dtype,
    )


def check_gemm(
    example: Example,
    device: torch.device,
    dtype: torch.dtype,
    block: tuple[int, int] | None = None,
    tile: int = 32,
    transposed: bool = False,
) -> None:
    """Raises unless the GEMM that reads the packed form multiplies by the unpacked values."""
    stack = example(device, dtype, block)
    weight_EOI = stack._plain_unpack(slice(None), dtype)
    check_kernel(stack._gemm_kernel(transposed), weight_EOI.mT if transposed else weight_EOI, tile)
