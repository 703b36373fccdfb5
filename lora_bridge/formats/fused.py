"""Detects and undoes the flattening of PEFT's fused experts, which writers have done differently under the same keys.

Shapes: E experts, R rank, I input features, O output features.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version
from torch import Tensor

from lora_bridge.errors import UserError
from lora_bridge.families import Family
from lora_bridge.formats.files import StoredAdapter
from lora_bridge.formats.keys import StoredFactor
from lora_bridge.formats.peft_config import written_by_peft
from lora_bridge.spec import Projection


@dataclass(frozen=True)
class FusedPacking:
    """How a file has flattened its experts. `of_peft` gives what PEFT reads from 0.19.1 on."""

    # The file's A is the update's B transposed, and the other way round.
    swapped: bool = False
    # B's columns run expert by expert, as A's rows do.
    expert_major: bool = False
    # Gate rows come before up rows, even if the model interleaves them.
    gate_first: bool = False

    @classmethod
    def of_peft(cls, family: Family) -> "FusedPacking":
        return cls(swapped=family.peft_swaps_experts)

    def shapes(self, projection: Projection, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns the shapes that the flattened A and B of `projection` have in such a file."""
        inputs, outputs = projection.in_features, projection.out_features
        if self.swapped:
            inputs, outputs = outputs, inputs
        return (projection.num_experts * rank, inputs), (outputs, projection.num_experts * rank)

    def unflatten(self, a: Tensor, b: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
        """Turns a file's A and B into [E, R, I] and [E, O, R]."""
        a = a.unflatten(0, (num_experts, -1))
        if self.expert_major:
            b = b.unflatten(1, (num_experts, -1)).transpose(0, 1)
        else:
            b = b.unflatten(1, (-1, num_experts)).permute(2, 0, 1)
        return (b.mT, a.mT) if self.swapped else (a, b)


def detect_packing(adapter: StoredAdapter, factors: Sequence[StoredFactor], family: Family) -> FusedPacking:
    """Works out how a file's fused experts are flattened, from their shapes and from what its config records."""
    fused = [stored for stored in factors if stored.storage == "fused"]
    if not fused or adapter.metadata is not None:
        return FusedPacking.of_peft(family)
    swapped = _swapped_by_shape(adapter, fused)
    if swapped is None:
        swapped = _swapped_by_version(adapter, family)
    if swapped and not (written_by_peft(adapter.config) or family.peft_swaps_experts):  # Megatron-Bridge 0.5
        return FusedPacking(swapped=True, expert_major=True, gate_first=True)
    return FusedPacking(swapped, _is_expert_major(adapter))


def _swapped_by_shape(adapter: StoredAdapter, fused: Sequence[StoredFactor]) -> bool | None:
    """Says whether A and B are swapped, judging by any projection that is not square. Returns None if all are square.

    A writer treats all projections alike, and a gated expert's two projections are never both square.
    """
    for stored in fused:
        projection = stored.location.projection
        tensor = adapter.tensors[stored.key]
        if stored.factor == "a" and tensor.dim() == 2 and projection.in_features != projection.out_features:
            return tensor.shape[1] == projection.out_features
    return None


def _swapped_by_version(adapter: StoredAdapter, family: Family) -> bool:
    """Says whether the PEFT release that the config names swaps A and B for this family."""
    # PEFT records its version from 0.18 on. Megatron-Bridge records none.
    recorded = adapter.config.get("peft_version") or ("0.17.0" if written_by_peft(adapter.config) else "")
    try:
        version = Version(recorded.partition("@")[0])
    except InvalidVersion:
        version = None
    # The order changed twice between 0.18.1 and 0.19.1, so a development build from that time could have either.
    if version is None or (Version("0.18.1") < version < Version("0.19.1") and version != Version("0.19.0")):
        raise UserError(
            "The adapter's experts are square, so their shapes do not tell A from B, and its config names no PEFT "
            'release that does. Set "peft_version" in it to the release whose layout it has: "0.19.1" for later '
            "ones, and for Megatron-Bridge 0.8."
        )
    if version < Version("0.19.0"):
        return not family.transposes_experts
    return (version == Version("0.19.0")) != family.peft_swaps_experts


def _is_expert_major(adapter: StoredAdapter) -> bool:
    """Says whether B's columns run expert by expert. Unsloth has used both orders, and newer releases record which."""
    order = adapter.config.get("lora_B_layout")
    auto_mapping = adapter.config.get("auto_mapping")
    from_unsloth = isinstance(auto_mapping, dict) and auto_mapping.get("unsloth_fixed")
    if order not in ("rank_major", "grouped_by_expert") and (order or from_unsloth):
        raise UserError(
            "Unsloth has packed fused experts in two orders with the same shapes, and this adapter does not say which. "
            'Set "lora_B_layout" in its config: "grouped_by_expert" (older releases) or "rank_major" (PEFT\'s order).'
        )
    return order == "grouped_by_expert"
