"""Works out which factor of which projection each key of an adapter file holds, whichever program wrote it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from lora_bridge.adapters.layout import Factor
from lora_bridge.errors import UserError
from lora_bridge.formats.files import StoredAdapter
from lora_bridge.formats.names import ProjectionIndex, TensorLocation
from lora_bridge.formats.peft import KEY_PREFIX
from lora_bridge.formats.peft_config import targets_parameter
from lora_bridge.spec import Projection

# dense: an ordinary layer's matrix. fused: all experts, flattened into one matrix as PEFT does it.
# stacked: [experts, ...], or [1, ...] for a shared factor. per_expert: one expert's matrix.
Storage = Literal["dense", "fused", "stacked", "per_expert"]
_FACTOR_KEY = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_(?P<table>[AB]))")
_SAVED_BASE = ".base_layer.weight"


@dataclass(frozen=True)
class StoredFactor:
    """What one tensor of an adapter file holds. `module` is its key without PEFT's prefix and `.lora_A.weight`."""

    key: str
    module: str
    factor: Factor
    location: TensorLocation
    storage: Storage


def identify_keys(adapter: StoredAdapter, index: ProjectionIndex) -> tuple[list[StoredFactor], list[str]]:
    """Returns the file's factors that belong to a projection, and the keys of the tensors that belong to none."""
    copies = set(saved_base_keys(adapter, index).values())
    matches = {key: _FACTOR_KEY.fullmatch(key.removeprefix(KEY_PREFIX)) for key in adapter.tensors if key not in copies}
    modules = {match[1] for match in matches.values() if match}
    located = {module: _locate(module, modules, adapter.config, index) for module in modules}
    known, unknown = [], []
    for key, match in matches.items():
        found = located[match[1]] if match else None
        if match and found and bool(match["table"]) == (found[0].projection.role == "embeddings"):
            known.append(StoredFactor(key, match[1], "a" if "A" in match.groups() else "b", *found))
        else:
            unknown.append(key)
    return known, unknown


def saved_base_keys(adapter: StoredAdapter, index: ProjectionIndex) -> dict[Projection, str]:
    """Returns the keys of the base weights that PEFT copies into an adapter of the embeddings or the head."""
    keys = {}
    for key in adapter.tensors:
        if key.endswith(_SAVED_BASE):
            projection = index.projection(key.removeprefix(KEY_PREFIX).removesuffix(_SAVED_BASE))
            if projection and projection.spans_vocabulary:
                keys[projection] = key
    return keys


def summarise_keys(keys: list[str]) -> str:
    """Names one of `keys` and counts the rest, for a message."""
    return keys[0] if len(keys) == 1 else f"{min(keys)} and {len(keys) - 1} more"


def _locate(
    module: str, modules: set[str], config: Mapping[str, Any], index: ProjectionIndex
) -> tuple[TensorLocation, Storage] | None:
    if location := index.locate(module):
        if not location.projection.num_experts:
            return location, "dense"
        return location, "stacked" if location.is_stack else "per_expert"
    location = _locate_fused(module, modules, config, index)
    return None if location is None else (location, "fused")


def _locate_fused(
    module: str, modules: set[str], config: Mapping[str, Any], index: ProjectionIndex
) -> TensorLocation | None:
    """Finds the projection of a fused pair, whose keys name the experts' module but not the projection.

    If both projections are adapted, PEFT stores down under `experts` and gate/up under `experts.base_layer`. If only
    one is, it is stored under `experts`, and only the config's `target_parameters` say which one it is.
    """
    block = module.removesuffix(".base_layer")
    down = index.projection(f"{block}.down_proj")
    up = index.projection(f"{block}.gate_up_proj") or index.projection(f"{block}.up_proj")
    stacks = [projection for projection in (down, up) if projection and projection.num_experts]
    if f"{block}.base_layer" in modules:
        return TensorLocation(stacks[0 if module == block else 1]) if len(stacks) == 2 else None
    if not stacks:
        return None
    # If the config targets both, this pair is down's, and the reader reports that gate/up's is missing.
    for stack in stacks:
        if targets_parameter(config, stack) or targets_parameter(config, replace(stack, name=f"{block}.{stack.leaf}")):
            return TensorLocation(stack)
    raise UserError(
        f"The adapter has tensors for {block}, but its target_parameters do not say whether they are for "
        "gate_up_proj or for down_proj. Add the one that was trained."
    )
