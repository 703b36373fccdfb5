"""The policy that a task measures its distance from: the base, or the adapter that the run started with."""

from lora_bridge.engines.base import Engine
from lora_bridge.models.sites import AdapterInit
from lora_bridge.recipe.schema import Recipe

# Checkpoints use the name.
_REFERENCE = "reference"


def add_reference(engine: Engine, recipe: Recipe) -> str | None:
    """After a warm start, adds a frozen copy of the initial adapter and returns its name. None stands for the base."""
    if not recipe.lora.init_from:
        return None
    engine.add_adapter(_REFERENCE, AdapterInit.from_weights(engine.weights(), recipe.lora.backend))
    return _REFERENCE
