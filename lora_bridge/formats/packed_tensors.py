"""Finds and decodes the tensors that a checkpoint stores as codes and scales: in MXFP4, or in block-quantised FP8.

Shapes: E experts; O output features; I input features.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from lora_bridge.errors import UserError
from lora_bridge.quant.fp8 import Fp8Stack
from lora_bridge.quant.mxfp4 import Mxfp4Stack

# The names that publishers give to a module's block scales, and to the activation scales, which training does not use.
_FP8_SCALE_LEAVES = ("weight_scale_inv", "scale", "qscale_weight")
_ACTIVATION_SCALES = ("activation_scale", ".input_scale", ".qscale_act")


class _Header(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str: ...


@dataclass(frozen=True)
class PackedTensor:
    """The keys of the two stored tensors that stand for one of `shape`."""

    codes: str
    scales: str
    shape: tuple[int, ...]


def find_mxfp4(stored: Mapping[str, _Header], where: object) -> dict[str, PackedTensor]:
    """Returns the MXFP4 stacks among the `stored` tensors, by the names of the [E, I, O] tensors that they encode."""
    found = {}
    for key, header in stored.items():
        if key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            scales = stored.get(f"{name}_scales")
            if scales is None or len(scales.shape) != 3 or header.shape != (*scales.shape, 16):
                raise UserError(f"{where} is not a whole MXFP4 checkpoint: {key} has no scales that fit it.")
            experts, outputs, groups = scales.shape
            found[name] = PackedTensor(key, f"{name}_scales", (experts, groups * 32, outputs))
    return found


def find_fp8(stored: Mapping[str, _Header], block: tuple[int, int], where: object) -> dict[str, PackedTensor]:
    """Returns the FP8 weights among the `stored` tensors. Without its scales, one would read as other numbers."""
    found = {}
    for key, header in stored.items():
        if header.dtype != "F8_E4M3":
            continue
        module = key.removesuffix(".weight")
        names = (f"{key}_scale_inv", *(f"{module}.{leaf}" for leaf in _FP8_SCALE_LEAVES))
        scales = next((name for name in names if name in stored), None)
        grid = (math.ceil(size / step) for size, step in zip(header.shape[-2:], block, strict=False))
        if scales is None or len(header.shape) < 2 or stored[scales].shape != (*header.shape[:-2], *grid):
            raise UserError(
                f"{where} is not a whole FP8 checkpoint: {key} has no scales for blocks of {block[0]} x {block[1]}, "
                "the weight_block_size in its config."
            )
        found[key] = PackedTensor(key, scales, header.shape)
    return found


def is_activation_scale(key: str) -> bool:
    return key.endswith(_ACTIVATION_SCALES)


def decode_mxfp4(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns [E, I, O] values, which are exact in bf16. Going one expert at a time keeps temporaries small."""
    stack = Mxfp4Stack(blocks, scales, dtype)
    experts, outputs, inputs = stack.shape
    weight_EIO = torch.empty(experts, inputs, outputs, dtype=dtype)
    for expert, weight_IO in enumerate(weight_EIO):
        weight_IO.copy_(stack.unpack(slice(expert, expert + 1), dtype)[0].T)
    return weight_EIO


def decode_fp8(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the values of a matrix or a stack, given scales whose blocks divide it evenly."""
    stack = Fp8Stack.of(codes.reshape(-1, *codes.shape[-2:]), scales.reshape(-1, *scales.shape[-2:]), dtype)
    return stack.unpack(slice(None), dtype).view(codes.shape)
