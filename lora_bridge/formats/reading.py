"""One reader for every adapter file. Each key is used, or nothing is returned.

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
from lora_bridge.formats.files import StoredAdapter, read_files
from lora_bridge.formats.fused import Packing, detect_packing
from lora_bridge.formats.keys import Entry, some_of, sort_keys
from lora_bridge.formats.names import Half, Places, guess_model_type, interleaves_gate_and_up, join_gate_up
from lora_bridge.formats.peft_config import is_targeted, pattern_name, plan_named, refuse_unsupported, written_by_peft
from lora_bridge.spec import FactorPlan, Projection


def read_adapter(
    source: str | os.PathLike[str], projections: Sequence[Projection], model_type: str | None = None
) -> AdapterWeights:
    """The adapter in a folder or a Hub repository, for a model with these projections, in fp32 on the CPU.

    `model_type`, from the model's transformers config, gives the order of gate and up rows. Without it, gpt-oss is
    recognised by its projections.
    """
    return interpret(read_files(source), projections, model_type)


def interpret(adapter: StoredAdapter, projections: Sequence[Projection], model_type: str | None) -> AdapterWeights:
    refuse_unsupported(adapter.config, trained=True)
    model_type = model_type or guess_model_type(projections)
    entries, strays = sort_keys(adapter, Places(projections))
    if strays:
        raise UserError(
            f"The adapter does not fit this model: no projection matches {some_of(strays)}. Check the base model. "
            "Adapters on the embeddings or the output head are not supported."
        )
    by_projection = defaultdict(list)
    for entry in entries:
        by_projection[entry.place.projection].append(entry)
    if not by_projection:
        raise UserError("The adapter holds no tensors.")
    notes = adapter.notes or {}
    promised = set(notes.get("plans", ()))
    if written_by_peft(adapter.config):  # other writers list bare names, whichever layers they trained
        promised |= {projection.name for projection in projections if is_targeted(adapter.config, projection)}
    if missing := promised - {projection.name for projection in by_projection}:
        raise UserError(f"The adapter targets {some_of(list(missing))}, but lacks the tensors. Check the base model.")

    reader = _Reader(adapter, detect_packing(adapter, entries, model_type), interleaves_gate_and_up(model_type))
    weights = {p.name: reader.factors(p, by_projection[p]) for p in projections if p in by_projection}
    return {
        name: _restored(factors, notes.get("plans", {}).get(name, {}))
        for name, factors in weights.items()
        if name not in notes.get("fillers", ()) or factors.b.any()
    }


class _Reader:
    def __init__(self, adapter: StoredAdapter, packing: Packing, interleaved: bool) -> None:
        self.adapter, self.packing, self.interleaved = adapter, packing, interleaved

    def factors(self, projection: Projection, entries: list[Entry]) -> Factors:
        halves: dict[Half | None, list[Entry]] = defaultdict(list)
        for entry in entries:
            halves[entry.place.half].append(entry)
        layouts = {entry.layout for entry in entries}
        if (None in halves and len(halves) > 1) or ("fused" in layouts and len(layouts) > 1):
            raise UserError(f"The adapter gives {projection.name} twice, in different layouts. Keep one.")
        if None not in halves:
            factors = self._joined({half: self._part(projection, found) for half, found in halves.items()})
        else:
            factors = self._part(projection, entries)
            gate_first = self.packing.gate_first or "fused" not in layouts
            if projection.num_experts and projection.leaf == "gate_up_proj" and self.interleaved and gate_first:
                factors = replace(factors, b=join_gate_up(*factors.b.chunk(2, 1), interleaved=True))
        copies = projection.num_experts
        shared_a, shared_b = (copies > 1 and len(factor) == 1 for factor in (factors.a, factors.b))
        plan = replace(factors.plan, shared_a=shared_a, shared_b=shared_b)
        return Factors(projection, plan, factors.a.contiguous(), factors.b.contiguous())

    def _part(self, projection: Projection, entries: list[Entry]) -> Factors:
        """A whole projection, or its gate or up half."""
        found = {factor: self._complete(factor, entries) for factor in ("a", "b")}
        # A shared factor has no expert's name, so the plans are those of the side that has.
        plans = [self._plan(entry) for entry in max(found.values(), key=len)]
        plan, layout = plans[0], entries[0].layout
        if any(other.rank != plan.rank for other in plans):
            raise UserError(f"The experts of {projection.name} have different ranks, which is not supported.")
        if layout == "fused":
            shapes = self.packing.shapes(projection, plan.rank)
            a, b = (self._take(side[0], shape) for side, shape in zip(found.values(), shapes, strict=True))
            return Factors(projection, plan, *self.packing.unflatten(a, b, projection.num_experts))
        outputs = projection.out_features // (2 if entries[0].place.half else 1)
        a = self._gathered(found["a"], (plan.rank, projection.in_features))
        b = self._gathered(found["b"], (outputs, plan.rank))
        if any(other.scale != plan.scale for other in plans):
            b = b * torch.tensor([other.scale / plan.scale for other in plans])[:, None, None]
        return Factors(projection, plan, a, b)

    def _complete(self, factor: Factor, entries: list[Entry]) -> list[Entry]:
        """One tensor, or one for each expert in order."""
        mine = sorted((entry for entry in entries if entry.factor == factor), key=lambda entry: entry.place.expert or 0)
        if not mine:
            raise UserError(f"The adapter has {entries[0].key} but lacks its lora_{factor.upper()}.")
        experts = [entry.place.expert for entry in mine]
        if len(mine) > 1 and (None in experts or len(set(experts)) < len(experts)):
            raise UserError(f"The adapter gives one factor twice, among {some_of([entry.key for entry in mine])}.")
        if experts != [None] and (absent := set(range(mine[0].place.projection.num_experts)) - set(experts)):
            raise UserError(f"The adapter has {mine[0].key} but lacks the same tensor for expert {min(absent)}.")
        return mine

    def _gathered(self, entries: list[Entry], shape: tuple[int, int]) -> Tensor:
        first = entries[0]
        if first.layout == "single":
            return torch.stack([self._take(entry, shape) for entry in entries])
        if first.layout == "dense":
            return self._take(first, shape)
        is_shared = self.adapter.tensors[first.key].shape[:1] == (1,)
        return self._take(first, (1 if is_shared else first.place.projection.num_experts, *shape))

    def _joined(self, halves: dict[Half | None, Factors]) -> Factors:
        """Gate and up as one projection: at their rank if they have the same A, else at the sum of their ranks."""
        first = next(iter(halves.values()))
        absent = replace(first, b=torch.zeros_like(first.b))
        gate, up = halves.get("gate", absent), halves.get("up", absent)
        a, gate_b, up_b = gate.a, gate.b, up.b * (up.plan.scale / gate.plan.scale)
        if not torch.equal(gate.a, up.a):
            copies = max(len(gate.a), len(up.a))
            a = torch.cat([gate.a.expand(copies, -1, -1), up.a.expand(copies, -1, -1)], 1)
            gate_b, up_b = F.pad(gate_b, (0, up.plan.rank)), F.pad(up_b, (gate.plan.rank, 0))
        b = join_gate_up(*torch.broadcast_tensors(gate_b, up_b), interleaved=self.interleaved)
        return Factors(first.projection, replace(gate.plan, rank=a.shape[1]), a, b)

    def _plan(self, entry: Entry) -> FactorPlan:
        config, projection = self.adapter.config, entry.place.projection
        return plan_named(config, projection.name if entry.layout == "fused" else pattern_name(config, entry.module))

    def _take(self, entry: Entry, shape: tuple[int, ...]) -> Tensor:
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


def _restored(factors: Factors, noted: dict[str, Any]) -> Factors:
    """Adds what we noted on writing, as far as the config and the tensors still agree with it."""
    plan, a, b = factors.plan, factors.a, factors.b
    if math.isclose(noted.get("scale", 0), plan.scale, rel_tol=1e-9):
        plan = replace(plan, scale=noted["scale"])
    if noted.get("shared_a") and (a == a[:1]).all():
        plan, a = replace(plan, shared_a=True), a[:1].clone()
    if noted.get("shared_b") and (b == b[:1]).all():
        plan, b = replace(plan, shared_b=True), b[:1].clone()
    return Factors(factors.projection, replace(plan, dropout=plan.dropout or noted.get("dropout", 0.0)), a, b)
