"""Reads an adapter, whichever program wrote it. A key that cannot be used is an error, and is never skipped.

Shapes: E experts, or 1 for a factor that they share; R rank; I input features; O output features.
"""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_bridge.adapters.layout import Factor
from lora_bridge.adapters.weights import AdapterWeights, Factors
from lora_bridge.errors import UserError
from lora_bridge.families import family_named
from lora_bridge.families.names import Half
from lora_bridge.formats.delta_net import with_inputs_joined
from lora_bridge.formats.files import StoredAdapter, read_files
from lora_bridge.formats.fused import FusedPacking, detect_packing
from lora_bridge.formats.keys import StoredFactor, identify_keys, saved_base_keys, summarise_keys
from lora_bridge.formats.names import ProjectionIndex
from lora_bridge.formats.peft_config import is_targeted, pattern_name, plan_named, refuse_unsupported, written_by_peft
from lora_bridge.formats.reshaping import join_gate_up
from lora_bridge.spec import FactorPlan, Projection


def read_adapter(source: str | os.PathLike[str], projections: Sequence[Projection]) -> AdapterWeights:
    """Reads the adapter in a folder or a Hub repository, for a model with these projections, in fp32 on the CPU."""
    return decode_adapter(read_files(source), projections)


def decode_adapter(adapter: StoredAdapter, projections: Sequence[Projection]) -> AdapterWeights:
    """Turns a file's tensors into each projection's factors, and refuses a file that does not fit the model."""
    refuse_unsupported(adapter.config, trained=True)
    family = projections[0].family if projections else family_named("")
    index = ProjectionIndex(projections, family)
    adapter = with_inputs_joined(adapter)
    entries, unknown_keys = identify_keys(adapter, index)
    if unknown_keys:
        raise UserError(
            f"The adapter does not fit this model: no projection matches {summarise_keys(unknown_keys)}. "
            "Check the base model. Whole layers, such as embeddings with added tokens, cannot be part of an adapter."
        )
    by_projection = defaultdict(list)
    for entry in entries:
        by_projection[entry.location.projection].append(entry)
    if not by_projection:
        raise UserError("The adapter holds no tensors.")
    metadata = adapter.metadata or {}
    plans = {index.own_name(name): plan for name, plan in metadata.get("plans", {}).items()}
    fillers = {index.own_name(name) for name in metadata.get("fillers", ())}
    expected = set(plans)
    if written_by_peft(adapter.config):  # other writers list bare names, whichever layers they trained
        # The adapter may have been trained on the language model alone.
        expected |= {p.name for p in projections if p.role != "towers" and is_targeted(adapter.config, p)}
    if missing := expected - {projection.name for projection in by_projection}:
        raise UserError(
            f"The adapter targets {summarise_keys(list(missing))}, but lacks the tensors. Check the base model."
        )

    reader = _FactorReader(adapter, detect_packing(adapter, entries, family), family.interleaves_gate_up)
    weights = {p.name: reader.factors(p, by_projection[p]) for p in projections if p in by_projection}
    weights = {
        name: _with_saved_plan(factors, plans.get(name, {}))
        for name, factors in weights.items()
        if name not in fillers or factors.b.any()
    }
    for projection, key in saved_base_keys(adapter, index).items():
        factors = weights.get(projection.name)
        shape = sorted((projection.in_features, projection.out_features))
        if factors is None or sorted(adapter.tensors[key].shape) != shape:
            raise UserError(f"The adapter replaces the base model's weight with {key}, which is not supported.")
        weights[projection.name] = replace(factors, saved_base=adapter.tensors[key])
    return weights


class _FactorReader:
    """Assembles each projection's A and B from the tensors of one file."""

    def __init__(self, adapter: StoredAdapter, packing: FusedPacking, interleaved: bool) -> None:
        self.adapter = adapter
        self.packing = packing
        self.interleaved = interleaved

    def factors(self, projection: Projection, entries: list[StoredFactor]) -> Factors:
        """Returns the factors of `projection`, with B's rows in the model's order, from all of its tensors."""
        halves: dict[Half | None, list[StoredFactor]] = defaultdict(list)
        for entry in entries:
            halves[entry.location.half].append(entry)
        storages = {entry.storage for entry in entries}
        if (None in halves and len(halves) > 1) or ("fused" in storages and len(storages) > 1):
            raise UserError(f"The adapter gives {projection.name} twice, in different layouts. Keep one.")
        if None not in halves:
            factors = self._join_halves({half: self._read_part(projection, found) for half, found in halves.items()})
        else:
            factors = self._read_part(projection, entries)
            gate_first = self.packing.gate_first or "fused" not in storages
            if projection.num_experts and projection.leaf == "gate_up_proj" and self.interleaved and gate_first:
                factors = replace(factors, b=join_gate_up(*factors.b.chunk(2, 1), interleaved=True))
        copies = projection.num_experts
        shared_a, shared_b = (copies > 1 and len(factor) == 1 for factor in (factors.a, factors.b))
        plan = replace(factors.plan, shared_a=shared_a, shared_b=shared_b)
        return Factors(projection, plan, factors.a.contiguous(), factors.b.contiguous())

    def _read_part(self, projection: Projection, entries: list[StoredFactor]) -> Factors:
        """Reads a whole projection, or its gate or up half if the file stores those apart."""
        found = {factor: self._entries_of(factor, entries) for factor in ("a", "b")}
        # Rank and alpha patterns name experts, and a shared factor's key names none. So ask the other factor's keys.
        plans = [self._plan(entry) for entry in max(found.values(), key=len)]
        plan = plans[0]
        if any(other.rank != plan.rank for other in plans):
            raise UserError(f"The experts of {projection.name} have different ranks, which is not supported.")
        if entries[0].storage == "fused":
            shapes = self.packing.shapes(projection, plan.rank)
            a, b = (self._checked_tensor(side[0], shape) for side, shape in zip(found.values(), shapes, strict=True))
            return Factors(projection, plan, *self.packing.unflatten(a, b, projection.num_experts))
        a = self._stack(found["a"], (plan.rank, projection.in_features))
        b = self._stack(found["b"], (entries[0].location.out_features, plan.rank))
        if any(other.scale != plan.scale for other in plans):
            b = b * torch.tensor([other.scale / plan.scale for other in plans])[:, None, None]
        return Factors(projection, plan, a, b)

    def _entries_of(self, factor: Factor, entries: list[StoredFactor]) -> list[StoredFactor]:
        """Returns the entries of one factor: a single one, or one for each expert in order. None may be missing."""
        matching = sorted(
            (entry for entry in entries if entry.factor == factor), key=lambda entry: entry.location.expert or 0
        )
        if not matching:
            raise UserError(f"The adapter has {entries[0].key} but lacks its lora_{factor.upper()}.")
        experts = [entry.location.expert for entry in matching]
        if len(matching) > 1 and (None in experts or len(set(experts)) < len(experts)):
            raise UserError(
                f"The adapter gives one factor twice, among {summarise_keys([entry.key for entry in matching])}."
            )
        if experts != [None] and (absent := set(range(matching[0].location.projection.num_experts)) - set(experts)):
            raise UserError(f"The adapter has {matching[0].key} but lacks the same tensor for expert {min(absent)}.")
        return matching

    def _stack(self, entries: list[StoredFactor], shape: tuple[int, int]) -> Tensor:
        """Returns one factor whose matrices have `shape`, with a leading axis if they are experts'."""
        first = entries[0]
        if first.storage == "per_expert":
            return torch.stack([self._checked_tensor(entry, shape) for entry in entries])
        if first.storage == "dense":
            return self._checked_tensor(first, shape)
        is_shared = self.adapter.tensors[first.key].shape[:1] == (1,)
        return self._checked_tensor(first, (1 if is_shared else first.location.projection.num_experts, *shape))

    def _join_halves(self, halves: dict[Half | None, Factors]) -> Factors:
        """Joins gate and up into one projection: at their rank if they have the same A, else at the sum of both."""
        first = next(iter(halves.values()))
        absent = replace(first, b=torch.zeros_like(first.b))
        gate, up = halves.get("gate", absent), halves.get("up", absent)
        a = gate.a
        gate_b = gate.b
        up_b = up.b * (up.plan.scale / gate.plan.scale)
        if not torch.equal(gate.a, up.a):
            copies = max(len(gate.a), len(up.a))
            a = torch.cat([gate.a.expand(copies, -1, -1), up.a.expand(copies, -1, -1)], 1)
            gate_b, up_b = F.pad(gate_b, (0, up.plan.rank)), F.pad(up_b, (gate.plan.rank, 0))
        b = join_gate_up(*torch.broadcast_tensors(gate_b, up_b), interleaved=self.interleaved)
        return Factors(first.projection, replace(gate.plan, rank=a.shape[1]), a, b)

    def _plan(self, entry: StoredFactor) -> FactorPlan:
        config = self.adapter.config
        if entry.storage == "fused":
            return plan_named(config, f"{entry.module.removesuffix('.base_layer')}.{entry.location.projection.leaf}")
        return plan_named(config, pattern_name(config, entry.module))

    def _checked_tensor(self, entry: StoredFactor, shape: tuple[int, ...]) -> Tensor:
        tensor = self.adapter.tensors[entry.key]
        if tensor.shape != shape:
            raise UserError(
                f"{entry.key} is {list(tensor.shape)}, but this model and the rank in the adapter's config need "
                f"{list(shape)}. Check the base model, `r` and `rank_pattern`."
            )
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise UserError(f"{entry.key} is {tensor.dtype}. Quantised adapters are not supported.")
        tensor = tensor.to(torch.float32, copy=True)  # the file's tensors may share memory, or be mapped from it
        if not tensor.isfinite().all():
            raise UserError(f"{entry.key} holds values that are not finite. Use an earlier checkpoint.")
        return tensor


def _with_saved_plan(factors: Factors, saved_plan: dict[str, Any]) -> Factors:
    """Restores the exact scale, the dropout and the sharing from our metadata, which PEFT's format cannot express.

    The scale and the sharing are used only if the config and the tensors, which may have been edited, still agree.
    """
    plan, a, b = factors.plan, factors.a, factors.b
    if math.isclose(saved_plan.get("scale", 0), plan.scale, rel_tol=1e-9):
        plan = replace(plan, scale=saved_plan["scale"])
    if saved_plan.get("shared_a") and (a == a[:1]).all():
        plan = replace(plan, shared_a=True)
        a = a[:1].clone()
    if saved_plan.get("shared_b") and (b == b[:1]).all():
        plan = replace(plan, shared_b=True)
        b = b[:1].clone()
    return Factors(factors.projection, replace(plan, dropout=plan.dropout or saved_plan.get("dropout", 0.0)), a, b)
