"""What differs between model families: one record in each file, and a generic record for a family that has none.

Any `Family` that a module of this package defines is found, so there is no list to edit. Code outside the package asks
a record for a fact, and never tests `model_type` itself. Nothing here imports torch or transformers.
"""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from types import MappingProxyType
from typing import Any

from lora_bridge.families.family import Family

__all__ = ["Family", "all_families", "family_named", "family_of", "family_of_megatron", "known_config_values"]


@cache
def all_families() -> Mapping[str, Family]:
    """Returns every record by its `model_type` and by each of its aliases, in alphabetical order."""
    families: dict[str, Family] = {}
    for module in iter_modules(__path__, f"{__name__}."):
        for value in vars(import_module(module.name)).values():
            for name in (value.model_type, *value.aliases) if isinstance(value, Family) else ():
                if families.setdefault(name, value) is not value:
                    raise RuntimeError(f"{module.name} defines a second record for {name}.")
    return MappingProxyType(dict(sorted(families.items())))


def family_named(model_type: str) -> Family:
    """Returns the record for `model_type`, or the generic record under that name."""
    return all_families().get(model_type) or Family(model_type=model_type)


def family_of(config: object) -> Family:
    """Returns the record for a transformers config, or for the mapping that its config.json holds."""
    model_type = config.get("model_type") if isinstance(config, Mapping) else getattr(config, "model_type", None)
    return family_named(model_type if isinstance(model_type, str) else "")


def family_of_megatron(config: object) -> Family:
    """Returns the record whose `megatron_markers` a Megatron `TransformerConfig` has, or the generic record."""
    for family in all_families().values():
        markers = family.megatron_markers
        if markers and all(getattr(config, setting, None) == value for setting, value in markers.items()):
            return family
    return family_named("")


def known_config_values(name: str) -> dict[str, Any] | None:
    """Returns the config values of the Hub model `name`, if a record lists it in `known_models`."""
    for family in all_families().values():
        if name in family.known_models:
            return {"model_type": family.model_type, **family.known_models[name]}
    return None
