"""The configs of the models that shipped recipes name, built with no network from their families' records."""

from copy import deepcopy
from pathlib import Path

from transformers import AutoConfig, PreTrainedConfig

from lora_bridge.engines.huggingface.loading import load_config
from lora_bridge.families import known_config_values
from lora_bridge.planning.settings import model_source
from lora_bridge.recipe.schema import ModelSection


def model_config(model: ModelSection) -> PreTrainedConfig:
    """Returns enough of the model's config to estimate its memory. The shipped recipes' models need no network."""
    known = None if model.revision or Path(model.path).exists() else known_config(model.path)
    return known or load_config(model_source(model))


def known_config(name: str) -> PreTrainedConfig | None:
    """Returns enough of the Hub model `name`'s config to size and rehearse it, or None if no record lists it."""
    values = known_config_values(name)
    return None if values is None else AutoConfig.for_model(**deepcopy(values))
