"""The formats that `model.quantize` can put experts in.

Shapes: E experts; O output features; I input features.
"""

from torch import Tensor

from lora_bridge.quant.fp8 import Fp8Stack
from lora_bridge.quant.nf4 import Nf4Stack
from lora_bridge.quant.scaled import ScaledStack

METHODS: dict[str, type[ScaledStack]] = {"nf4": Nf4Stack, "fp8": Fp8Stack}


def part_rows(leaf: str, out_features: int) -> int:
    """Returns the rows of the smallest part in which a checkpoint may hold the experts' projection called `leaf`.

    Blocks stay within a part, so the values do not depend on whether gate and up are stored together.
    """
    return out_features // 2 if leaf == "gate_up_proj" else out_features


def round_in_place(weight_EOI: Tensor, method: str, part_rows: int) -> None:
    """Replaces the weights by the values that they have once quantised."""
    for weight_1OI in weight_EOI.split(1):
        stack = METHODS[method].quantize(weight_1OI, weight_1OI.dtype, weight_1OI.device, part_rows)
        weight_1OI.copy_(stack.unpack(slice(None), weight_1OI.dtype))
