"""Adding the adapter to the Hugging Face tensors that Bridge exports.

Shapes: E experts, R rank, I input features, O output features.
"""

import re

import torch
from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights, Factors
from lora_bridge.errors import UserError
from lora_bridge.formats.names import Place, Places, holds_experts_transposed, interleaves_gate_and_up, split_gate_up
from lora_bridge.spec import layer_pattern

_WEIGHT_SUFFIX = re.compile(r"(\.weight|\.weight_packed|_blocks)$")
_UNQUANTISED = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Merger:
    def __init__(self, weights: AdapterWeights, model_type: str) -> None:
        self.weights, self.model_type = weights, model_type
        self.places = Places([factors.projection for factors in weights.values()])

    def require_names_in(self, checkpoint_keys: list[str]) -> None:
        """An update under a name that the checkpoint does not use would reach nothing, without an error."""
        found = {place.projection.name for key in checkpoint_keys if (place := self._place(key))}
        if missing := self.weights.keys() - found:
            raise UserError(
                f"Cannot export {layer_pattern(min(missing))}: this model's checkpoint holds it under another name, "
                "so the update would be lost. Train this model with Bridge's own LoRA."
            )

    @torch.no_grad()
    def merged(self, key: str, tensor: Tensor) -> Tensor:
        """`tensor` may be the base weight itself, so it is never written to."""
        if (place := self._place(key)) is None:
            return tensor
        if tensor.dtype not in _UNQUANTISED:
            raise UserError(
                f"Cannot merge the adapter into {key}, which Bridge exports as {tensor.dtype}: rounding to that would "
                "erase the update. Export unquantised weights, or send the adapter by itself."
            )
        a_ERI, b_EOR = (
            factor.to(tensor.device) for factor in self._factors(self.weights[place.projection.name], place)
        )
        result = tensor.clone(memory_format=torch.contiguous_format)
        weight_EOI = result if result.dim() == 3 else result[None]
        shape = (len(a_ERI), b_EOR.shape[1], a_ERI.shape[2])
        is_square = shape[1] == shape[2]
        if result.dim() == 3 and (holds_experts_transposed(self.model_type) if is_square else result.shape != shape):
            weight_EOI = weight_EOI.mT
        if weight_EOI.shape != shape:
            raise UserError(f"Cannot merge the adapter into {key}: it is {list(tensor.shape)}, not {list(shape)}.")
        # One expert at a time, so that the fp32 update stays small beside a stack of them.
        for weight_OI, a_RI, b_OR in zip(weight_EOI, a_ERI, b_EOR, strict=True):
            weight_OI.copy_(weight_OI + b_OR @ a_RI)
        return result

    def _place(self, key: str) -> Place | None:
        return self.places.find(_WEIGHT_SUFFIX.sub("", key))

    def _factors(self, factors: Factors, place: Place) -> tuple[Tensor, Tensor]:
        """With the scale in A, and a leading axis even for one matrix."""
        if not factors.projection.num_experts:
            return factors.plan.scale * factors.a[None], factors.b[None]
        experts = slice(None) if place.expert is None else slice(place.expert, place.expert + 1)
        a_ERI, b_EOR = factors.per_expert("a")[experts], factors.per_expert("b")[experts]
        if place.half:
            b_EOR = split_gate_up(b_EOR, interleaved=interleaves_gate_and_up(self.model_type))[place.half == "up"]
        return factors.plan.scale * a_ERI, b_EOR
