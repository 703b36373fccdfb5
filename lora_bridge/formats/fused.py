"""Unflattening PEFT's fused experts, which different writers have packed differently under the same keys.

Shapes: E experts, R rank, I input features, O output features.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version
from torch import Tensor

from lora_bridge.errors import UserError
from lora_bridge.formats.files import StoredAdapter
from lora_bridge.formats.keys import Entry
from lora_bridge.formats.names import holds_experts_transposed
from lora_bridge.formats.peft_config import written_by_peft
from lora_bridge.spec import Projection


@dataclass(frozen=True)
class Packing:
    """How a file departs from what PEFT reads from 0.19.1 on."""

    # The file's A is the update's B transposed, and the other way round.
    swapped: bool = False
    # B's columns run expert by expert, as A's rows do.
    expert_major: bool = False
    # Gate rows come before up rows, even if the model interleaves them.
    gate_first: bool = False

    def shapes(self, projection: Projection, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
        inputs, outputs = projection.in_features, projection.out_features
        if self.swapped:
            inputs, outputs = outputs, inputs
        return (projection.num_experts * rank, inputs), (outputs, projection.num_experts * rank)

    def unflatten(self, a: Tensor, b: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
        """[E, R, I] and [E, O, R]."""
        a = a.unflatten(0, (num_experts, -1))
        if self.expert_major:
            b = b.unflatten(1, (num_experts, -1)).transpose(0, 1)
        else:
            b = b.unflatten(1, (-1, num_experts)).permute(2, 0, 1)
        return (b.mT, a.mT) if self.swapped else (a, b)


def detect_packing(adapter: StoredAdapter, entries: Sequence[Entry], model_type: str | None) -> Packing:
    fused = [entry for entry in entries if entry.layout == "fused"]
    if not fused or adapter.notes is not None:
        return Packing()
    swapped = _swapped_by_shape(adapter, fused)
    if swapped is None:
        swapped = _swapped_by_version(adapter, model_type)
    if swapped and not written_by_peft(adapter.config):  # Megatron-Bridge 0.5
        return Packing(swapped=True, expert_major=True, gate_first=True)
    return Packing(swapped, _is_expert_major(adapter))


def _swapped_by_shape(adapter: StoredAdapter, fused: Sequence[Entry]) -> bool | None:
    """A gated expert's two projections are never both square, and a writer treats both alike."""
    for entry in fused:
        projection, tensor = entry.place.projection, adapter.tensors[entry.key]
        if entry.factor == "a" and tensor.dim() == 2 and projection.in_features != projection.out_features:
            return tensor.shape[1] == projection.out_features
    return None


def _swapped_by_version(adapter: StoredAdapter, model_type: str | None) -> bool:
    # PEFT records its version from 0.18 on. Megatron-Bridge records none.
    recorded = adapter.config.get("peft_version") or ("0.17.0" if written_by_peft(adapter.config) else "")
    try:
        version = Version(recorded.partition("@")[0])
    except InvalidVersion:
        version = None
    # The layout changed twice, each time between two releases.
    if version is None or (Version("0.18.1") < version < Version("0.19.1") and version != Version("0.19.0")):
        raise UserError(
            "The adapter's experts are square, so their shapes do not tell A from B, and its config names no PEFT "
            'release that does. Set "peft_version" in it to the release whose layout it has: "0.19.1" for later '
            "ones, and for Megatron-Bridge 0.8."
        )
    if version < Version("0.19.0"):
        return not holds_experts_transposed(model_type)
    return version == Version("0.19.0")


def _is_expert_major(adapter: StoredAdapter) -> bool:
    """Unsloth has trained with both orders, and its newer releases record which."""
    layout, mapping = adapter.config.get("lora_B_layout"), adapter.config.get("auto_mapping")
    from_unsloth = isinstance(mapping, dict) and mapping.get("unsloth_fixed")
    if layout not in ("rank_major", "grouped_by_expert") and (layout or from_unsloth):
        raise UserError(
            "Unsloth has packed fused experts in two orders with the same shapes, and this adapter does not say which. "
            'Set "lora_B_layout" in its config: "grouped_by_expert" (older releases) or "rank_major" (PEFT\'s order).'
        )
    return layout == "grouped_by_expert"
