"""Decides whether a consumer would apply an adapter file as it was trained, by that consumer's own loading rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.errors import UserError
from lora_bridge.families import family_of
from lora_bridge.formats.consumers import consumer_for
from lora_bridge.formats.consumers.consumer import InspectedFile
from lora_bridge.formats.delta_net import JOINED_INPUT, with_inputs_joined
from lora_bridge.formats.files import StoredAdapter
from lora_bridge.formats.fused import detect_packing
from lora_bridge.formats.keys import identify_keys, summarise_keys
from lora_bridge.formats.names import ProjectionIndex
from lora_bridge.formats.reading import decode_adapter
from lora_bridge.spec import Projection

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass
class Verdict:
    """The result of verifying a file. It passes if there are no `problems`; `notes` are only for information."""

    # None if we cannot read the adapter ourselves.
    weights: AdapterWeights | None
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Whether an export for this consumer would fix a problem.
    convertible: bool = False


def verify_adapter(
    adapter: StoredAdapter, format: str, projections: Sequence[Projection], config: PreTrainedConfig
) -> Verdict:
    """Checks each tensor of `adapter` against the rules of `format`'s consumer, for a model with this `config`."""
    consumer = consumer_for(format)
    try:
        weights = decode_adapter(adapter, projections)
    except UserError as error:
        return Verdict(None, [str(error)])
    family = family_of(config)
    stored_keys = adapter.tensors.keys()
    adapter = with_inputs_joined(adapter)
    factors, _ = identify_keys(adapter, ProjectionIndex(projections, family))
    modules = {stored.module for stored in factors}
    file = InspectedFile(adapter, factors, modules, detect_packing(adapter, factors, family), config)

    misread, unsupported = defaultdict(list), defaultdict(list)
    for stored in factors:
        projection = stored.location.projection
        is_split = stored.key not in stored_keys
        if reason := consumer.unsupported_reason(projection, config):
            unsupported[reason].append(stored.key)
        elif projection.leaf == JOINED_INPUT and is_split != consumer.splits_delta_net_input:
            misread[f"{consumer.name} takes this as {'one layer' if is_split else 'three layers'}"].append(stored.key)
        elif reason := consumer.loading_problem(stored, file):
            misread[reason].append(stored.key)
    problems = [f"{summarise_keys(keys)}: {reason}." for reason, keys in misread.items()]
    problems += [f"{summarise_keys(keys)}: {reason}. Use `lora-bridge merge`." for reason, keys in unsupported.items()]
    if untrained := _untrained_projections(weights):
        problems.append(f"{summarise_keys(untrained)}: a factor is all zero, so the adapter changes nothing there.")

    notes = list(consumer.warnings(file))
    if family.interleaves_gate_up and not adapter.metadata and any(stored.storage == "stacked" for stored in factors):
        notes.append("Stacked experts are taken to hold all gate rows first. The file cannot show whether they do.")
    return Verdict(weights, problems, notes, convertible=bool(misread) and not unsupported)


def _untrained_projections(weights: AdapterWeights) -> list[str]:
    """Returns the projections that have exactly one all-zero factor, as they do before any training.

    Two zero factors are how exporters fill out a fused layer, so those count only if the adapter has nothing else.
    """
    inactive = [name for name, factors in weights.items() if not (factors.a.any() and factors.b.any())]
    untrained = [name for name in inactive if weights[name].a.any() or weights[name].b.any()]
    return untrained or (inactive if len(inactive) == len(weights) else [])
