"""What each key of an adapter file stands for, whichever program wrote it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lora_bridge.adapters.layout import Factor
from lora_bridge.errors import UserError
from lora_bridge.formats.files import StoredAdapter
from lora_bridge.formats.names import Place, Places
from lora_bridge.formats.peft import KEY_PREFIX
from lora_bridge.formats.peft_config import targets_parameter

# dense: an ordinary matrix. fused: PEFT's flattened experts. stacked: [experts or 1, ...]. single: one expert's matrix.
Layout = Literal["dense", "fused", "stacked", "single"]


@dataclass(frozen=True)
class Entry:
    """One tensor. `module` is its key without the prefix and the factor."""

    key: str
    module: str
    factor: Factor
    place: Place
    layout: Layout


def sort_keys(adapter: StoredAdapter, places: Places) -> tuple[list[Entry], list[str]]:
    """The keys that belong to a projection, and those that do not."""
    factors = {key: re.fullmatch(r"(.+)\.lora_([AB])\.weight", key.removeprefix(KEY_PREFIX)) for key in adapter.tensors}
    modules = {found[1] for found in factors.values() if found}
    located = {module: _locate(module, modules, adapter.config, places) for module in modules}
    entries, strays = [], []
    for key, found in factors.items():
        if found and (location := located[found[1]]):
            entries.append(Entry(key, found[1], "a" if found[2] == "A" else "b", *location))
        else:
            strays.append(key)
    return entries, strays


def some_of(keys: list[str]) -> str:
    return keys[0] if len(keys) == 1 else f"{min(keys)} and {len(keys) - 1} more"


def _locate(module: str, modules: set[str], config: Mapping[str, Any], places: Places) -> tuple[Place, Layout] | None:
    if place := places.find(module):
        return place, "dense" if not place.projection.num_experts else "stacked" if place.expert is None else "single"
    block = module.removesuffix(".base_layer")
    down = places.projection(f"{block}.down_proj")
    up = places.projection(f"{block}.gate_up_proj") or places.projection(f"{block}.up_proj")
    fused = [projection for projection in (down, up) if projection and projection.num_experts]
    if len(fused) < (2 if f"{block}.base_layer" in modules else 1):
        return None
    if f"{block}.base_layer" in modules:
        return Place(fused[module != block]), "fused"
    # A lone pair is not named, so only the config tells which it is. With both targeted, the inner one is missing.
    if targeted := [projection for projection in fused if targets_parameter(config, projection)]:
        return Place(targeted[0]), "fused"
    raise UserError(
        f"The adapter has tensors for {block}, but its target_parameters do not say whether they are for "
        "gate_up_proj or for down_proj. Add the one that was trained."
    )
