"""Describes the part of its projections that one rank's layer holds, and moves factors between part and whole.

Shapes: E experts (1 for a shared factor; absent for a dense layer), R rank, I input features, O output features.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from lora_bridge.spec import FactorPlan, Projection

Factor = Literal["a", "b"]
FACTORS: tuple[Factor, Factor] = ("a", "b")


@dataclass(frozen=True)
class LayerLayout:
    """Describes one rank's base weight in terms of the Hugging Face projections that it computes.

    Think of the projections' weights stacked one below the other. `rows` gives the row of that stack for each local
    output feature, as ranges; `columns` the local input features; `experts` the local experts.
    """

    projections: tuple[Projection, ...]
    rows: tuple[range, ...]
    columns: range
    experts: range = range(0)

    @classmethod
    def whole(cls, projection: Projection) -> "LayerLayout":
        """Describes a layer that holds all of one projection."""
        rows, columns = range(projection.out_features), range(projection.in_features)
        return cls((projection,), (rows,), columns, range(projection.num_experts))


class FactorLayout:
    """Maps whole factors to a layer's two parameters: the projections' A stacked, and one B in the base's row order.

    Fused projections keep factors of their own, so q, k and v are the same function here as in transformers. Each
    takes `rank` rows of A. Entries that belong to no projection (smaller ranks, unadapted rows) stay zero.
    """

    def __init__(self, layer: LayerLayout, plans: Mapping[str, FactorPlan]) -> None:
        self.layer = layer
        self.projections = [projection for projection in layer.projections if projection.name in plans]
        self.plans = {projection.name: plans[projection.name] for projection in self.projections}
        self.rank = max(plan.rank for plan in self.plans.values())

    def __getstate__(self) -> dict[str, object]:
        # Layouts cross ranks as plain data: megatron-core's safe unpickler refuses tensors.
        return {key: value for key, value in vars(self).items() if key != "_row_maps"}

    def is_shared(self, factor: Factor) -> bool:
        plan = next(iter(self.plans.values()))
        return plan.shared_a if factor == "a" else plan.shared_b

    def local_shape(self, factor: Factor) -> tuple[int, ...]:
        experts = self._expert_axis(factor, len(self.layer.experts))
        if factor == "a":
            return (*experts, len(self.projections) * self.rank, len(self.layer.columns))
        return (*experts, sum(map(len, self.layer.rows)), self.rank)

    def whole_shape(self, factor: Factor, projection: Projection) -> tuple[int, ...]:
        experts = self._expert_axis(factor, projection.num_experts)
        rank = self.plans[projection.name].rank
        return (*experts, rank, projection.in_features) if factor == "a" else (*experts, projection.out_features, rank)

    def part_key(self, factor: Factor) -> tuple[object, ...]:
        """Returns a key that is equal on the ranks that hold the same part of the same factor."""
        features = self.layer.columns if factor == "a" else self.layer.rows
        return (self.projections[0].name, factor, features, None if self.is_shared(factor) else self.layer.experts)

    def row_owners(self) -> Tensor:
        """Returns [O, adapted projections, 1]: whether a local output feature belongs to that projection."""
        owners = torch.zeros(self.local_shape("b")[-2], len(self.projections), 1, dtype=torch.bool, device="cpu")
        for slot, projection in enumerate(self.projections):
            owners[self._row_maps[projection.name][0], slot] = True
        return owners

    def take(self, factor: Factor, wholes: Mapping[str, Tensor]) -> Tensor:
        """Returns this rank's parameter, cut from each projection's whole factor."""
        local = next(iter(wholes.values())).new_zeros(self.local_shape(factor))
        for slot, projection in enumerate(self.projections):
            in_local, in_whole = self._indices(factor, slot)
            local[in_local] = wholes[projection.name][in_whole].to(local)
        return local

    def place(self, factor: Factor, local: Tensor, wholes: Mapping[str, Tensor]) -> None:
        """Writes this rank's parameter into each projection's whole factor."""
        for slot, projection in enumerate(self.projections):
            in_local, in_whole = self._indices(factor, slot)
            wholes[projection.name][in_whole] = local[in_local]

    def _expert_axis(self, factor: Factor, count: int) -> tuple[int, ...]:
        if not self.layer.experts:
            return ()
        return (1,) if self.is_shared(factor) else (count,)

    def _indices(self, factor: Factor, slot: int) -> tuple[tuple, tuple]:
        """Returns where one projection's entries are in this rank's parameter, and where in its whole factor."""
        name = self.projections[slot].name
        rank = self.plans[name].rank
        layer = self.layer
        is_per_expert = layer.experts and not self.is_shared(factor)
        experts = slice(layer.experts.start, layer.experts.stop) if is_per_expert else ...
        if factor == "a":
            rows, columns = slice(slot * self.rank, slot * self.rank + rank), layer.columns
            return (..., rows, slice(None)), (experts, slice(None), slice(columns.start, columns.stop))
        local_rows, whole_rows = self._row_maps[name]
        return (..., local_rows, slice(rank)), (experts, whole_rows, slice(None))

    @cached_property
    def _row_maps(self) -> dict[str, tuple[Tensor | slice, Tensor | slice]]:
        """For each projection, its local output features and their rows in its whole B."""
        layer = self.layer
        if len(layer.projections) == 1 and len(layer.rows) == 1:
            (rows,) = layer.rows
            return {layer.projections[0].name: (slice(None), slice(rows.start, rows.stop, rows.step))}
        stacked_O = torch.cat([torch.arange(rows.start, rows.stop, rows.step, device="cpu") for rows in layer.rows])
        ends = accumulate(projection.out_features for projection in layer.projections)
        maps: dict[str, tuple[Tensor | slice, Tensor | slice]] = {}
        for projection, end in zip(layer.projections, ends, strict=True):
            start = end - projection.out_features
            local_rows = ((stacked_O >= start) & (stacked_O < end)).nonzero().flatten()
            maps[projection.name] = (local_rows, stacked_O[local_rows] - start)
        return maps
