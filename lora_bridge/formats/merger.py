"""Adds an adapter's update to a base model's tensors, which it finds by their names in the checkpoint.

`lora-bridge merge` and Megatron-Bridge's exports both merge through this.
Shapes: E experts, R rank, I input features, O output features.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.errors import UserError
from lora_bridge.families import Family
from lora_bridge.formats.names import ProjectionIndex, TensorLocation
from lora_bridge.formats.reshaping import split_gate_up
from lora_bridge.quant.methods import part_rows, round_in_place
from lora_bridge.spec import Projection, Role

# Quantised weights are recognised too, so that callers can refuse them and not pass them on unmerged.
_WEIGHT_SUFFIX = re.compile(r"(\.weight|\.weight_packed|_blocks)$")
_BLOCK_ELEMENTS = 2**25


@dataclass
class MergeErrorStats:
    """Running sums that compare the change in the stored weights with the update that the adapter asks for."""

    update_squared: float = 0.0
    update_dot_change: float = 0.0
    error_squared: float = 0.0

    @property
    def kept_share(self) -> float:
        """The share of the update that rounding kept: the component of the change along the update."""
        return self.update_dot_change / self.update_squared if self.update_squared else 1.0

    @property
    def relative_error(self) -> float:
        """The norm of the rounding error, as a share of the update's norm."""
        return math.sqrt(self.error_squared / self.update_squared) if self.update_squared else 0.0

    def add(self, update: Tensor, change: Tensor) -> None:
        self.update_squared += update.square().sum().item()
        self.update_dot_change += (update * change).sum().item()
        self.error_squared += (change - update).square().sum().item()


class Merger:
    """Merges `weights` into tensors one at a time.

    A checkpoint may hold stacked experts as [E, O, I] or, transposed, as [E, I, O]. A stack that is not square shows
    which. A square one is taken to be like the other stacks among `shapes`, if the checkpoint's shapes are known in
    advance, and otherwise as transformers holds this family's. `projections` may list unadapted ones for that purpose.
    `loaded_name` gives the name that a checkpoint's key has in the loaded model, for keys that we cannot place alone.
    """

    def __init__(
        self,
        weights: AdapterWeights,
        family: Family,
        projections: Sequence[Projection] = (),
        shapes: Mapping[str, tuple[int, ...]] | None = None,
        loaded_name: Callable[[str], str] = lambda key: key,
    ) -> None:
        self._loaded_name = loaded_name
        self._weights = weights
        self._family = family
        self._index = ProjectionIndex(projections or [factors.projection for factors in weights.values()], family)
        self._transposed = family.transposes_experts
        for key, shape in (shapes or {}).items():
            if (shown := _shows_transposed(self.locate_any(key), shape)) is not None:
                self._transposed = shown
                break

    def locate(self, key: str) -> TensorLocation | None:
        """Returns the part of an adapted projection that the checkpoint's `key` holds, or None if it gets no update."""
        location = self.locate_any(key)
        return location if location and location.projection.name in self._weights else None

    def keys_of(self, role: Role, keys: Iterable[str]) -> list[str]:
        """Returns those of a checkpoint's `keys` that hold a projection with this role, adapted or not."""
        return [key for key in keys if (found := self.locate_any(key)) and found.projection.role == role]

    def expected_shape(self, location: TensorLocation) -> tuple[int, ...]:
        """Returns the shape that the checkpoint's tensor for `location` should have."""
        matrix = (location.out_features, location.projection.in_features)
        if not location.is_stack:
            return matrix[::-1] if location.projection.stores_inputs_first else matrix
        return (location.projection.num_experts, *(reversed(matrix) if self._transposed else matrix))

    @torch.no_grad()
    def add_update(self, key: str, tensor: Tensor, stats: MergeErrorStats | None = None) -> None:
        """Adds the update for `key`, if it has one, to `tensor` in place. The sum is taken in fp32 and rounded once."""
        if (location := self.locate(key)) is None:
            return
        a_ERI, b_EOR = (factor.to(tensor.device) for factor in self._factors(location))
        weight_EOI = self._as_stack(location, tensor)
        shape = (len(a_ERI), b_EOR.shape[1], a_ERI.shape[2])
        if weight_EOI.shape != shape:
            raise UserError(f"Cannot merge the adapter into {key}: it is {list(tensor.shape)}, not {list(shape)}.")

        factors = self._weights[location.projection.name]
        factors.check_base(tensor)
        # A block of rows at a time, so that the fp32 copies stay small beside a stack of experts or a vocabulary.
        rows = max(1, _BLOCK_ELEMENTS // shape[2])
        for matrix, a_RI, b in zip(weight_EOI, a_ERI, b_EOR, strict=True):
            for weight_OI, b_OR in zip(matrix.split(rows), b.split(rows), strict=True):
                update_OI = factors.plan.scale * b_OR @ a_RI
                before_OI = weight_OI.to(torch.promote_types(weight_OI.dtype, torch.float32), copy=True)
                weight_OI.copy_(before_OI + update_OI)
                if stats is not None:
                    stats.add(update_OI, weight_OI - before_OI)

    def round_experts(self, key: str, tensor: Tensor, method: str) -> None:
        """If `key` holds experts, adapted or not, gives `tensor` the values that `model.quantize=method` trains on."""
        location = self.locate_any(key)
        if location is not None and location.projection.num_experts:
            rows = part_rows(location.projection.leaf, location.projection.out_features)
            round_in_place(self._as_stack(location, tensor), method, rows)

    def _as_stack(self, location: TensorLocation, tensor: Tensor) -> Tensor:
        """Views a stored tensor as [E, O, I]."""
        weight_EOI = tensor if tensor.dim() == 3 else tensor[None]
        shown = _shows_transposed(location, tensor.shape)
        is_transposed_stack = tensor.dim() == 3 and (self._transposed if shown is None else shown)
        if is_transposed_stack or location.projection.stores_inputs_first:
            weight_EOI = weight_EOI.mT
        return weight_EOI

    def locate_any(self, key: str) -> TensorLocation | None:
        """Returns the part of a projection, adapted or not, that the checkpoint's `key` holds."""
        location = self._index.locate(_WEIGHT_SUFFIX.sub("", key))
        return location or self._index.locate(_WEIGHT_SUFFIX.sub("", self._loaded_name(key)))

    def _factors(self, location: TensorLocation) -> tuple[Tensor, Tensor]:
        """Returns A and B for the experts and rows at `location`, with a leading axis even for a single matrix."""
        factors = self._weights[location.projection.name]
        if not factors.projection.num_experts:
            return factors.a[None], factors.b[None]
        experts = slice(None) if location.expert is None else slice(location.expert, location.expert + 1)
        b_EOR = factors.per_expert("b")[experts]
        if location.half:
            gate_EOR, up_EOR = split_gate_up(b_EOR, interleaved=self._family.interleaves_gate_up)
            b_EOR = gate_EOR if location.half == "gate" else up_EOR
        return factors.per_expert("a")[experts], b_EOR


def _shows_transposed(location: TensorLocation | None, shape: Sequence[int]) -> bool | None:
    """Says whether a stack of this `shape` is [E, I, O]. Returns None if it is square, or is not a stack of experts."""
    if location is None or len(shape) != 3 or location.out_features == location.projection.in_features:
        return None
    return shape[1] == location.projection.in_features
