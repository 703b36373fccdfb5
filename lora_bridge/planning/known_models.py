"""The configs of the models that shipped recipes name, built with no network from their families' records."""

from copy import deepcopy

from transformers import AutoConfig, PreTrainedConfig

from lora_bridge.families import known_config_values


def known_config(name: str) -> PreTrainedConfig | None:
    """Returns enough of the Hub model `name`'s config to size and rehearse it, or None if no record lists it."""
    values = known_config_values(name)
    return None if values is None else AutoConfig.for_model(**deepcopy(values))
