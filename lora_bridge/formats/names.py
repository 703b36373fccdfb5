"""Finds the projection that a name in a checkpoint or an adapter file refers to, however its writer spelt it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lora_bridge.families import Family
from lora_bridge.families.names import FUSED_EXPERT_PARTS, Half
from lora_bridge.spec import Projection


@dataclass(frozen=True)
class TensorLocation:
    """The part of a projection that one stored tensor covers: all of it, or one `expert`, or the gate or up `half`."""

    projection: Projection
    half: Half | None = None
    expert: int | None = None

    @property
    def out_features(self) -> int:
        """The number of the projection's rows that the tensor covers."""
        return self.projection.out_features // (2 if self.half else 1)

    @property
    def is_stack(self) -> bool:
        """Whether the tensor covers all of a projection's experts, and not one matrix."""
        return bool(self.projection.num_experts) and self.expert is None


class ProjectionIndex:
    """Looks a model's projections up by their names in transformers 4 or 5, in a checkpoint or in a server."""

    def __init__(self, projections: Sequence[Projection], family: Family) -> None:
        self._renames = family.renames
        self._by_name = {self._renamed(projection.name): projection for projection in projections}
        self._by_name |= {projection.name: projection for projection in projections}

    def projection(self, name: str) -> Projection | None:
        """Returns the projection that `name` refers to as a whole, if there is one."""
        return self._by_name.get(name) or self._by_name.get(self._renamed(name))

    def own_name(self, name: str) -> str:
        """Returns the model's name for the projection that `name` refers to, or `name` if there is none."""
        projection = self.projection(name)
        return name if projection is None else projection.name

    def locate(self, name: str) -> TensorLocation | None:
        """Returns the projection, or the part of one, that `name` refers to, as in `mlp.experts.3.up_proj`."""
        if projection := self.projection(name):
            return TensorLocation(projection)
        found = re.fullmatch(r"(?P<block>.*\.experts)(?:\.(?P<expert>0|[1-9][0-9]{0,8}))?\.(?P<leaf>\w+)", name)
        if not found:
            return None
        leaf = found["leaf"]
        expert = int(found["expert"]) if found["expert"] else None
        for fused_leaf, half in ((leaf, None), FUSED_EXPERT_PARTS.get(leaf, (leaf, None))):
            projection = self.projection(f"{found['block']}.{fused_leaf}")
            if projection and (expert or 0) < projection.num_experts:
                return TensorLocation(projection, half, expert)
        return None

    def _renamed(self, name: str) -> str:
        for pattern, replacement in self._renames:
            name = re.sub(pattern, replacement, name)
        return name


def parent_of(name: str) -> str:
    """Returns a dotted name without its last part."""
    return name.rpartition(".")[0]


def with_language_prefix(name: str, prefix: str) -> str:
    """Returns the name of a language model's layer with `prefix` in place of its own."""
    return re.sub(r"^(model\.language_model|language_model\.model|model(?!\.\w+_model))\.", prefix, name)


def per_expert_name(projection: Projection, family: Family) -> str:
    """Returns `projection`'s name with the block and router names that go with the family's per-expert keys."""
    names = family.per_expert_names
    if names is None:
        return projection.name
    name = projection.name.replace(".mlp.", f".{names.block}.")
    is_router = projection.role == "router" and projection.leaf in ("gate", "router")  # not a shared expert's gate
    return f"{parent_of(name)}.{names.router}" if is_router else name
