"""Asks transformers how it renames a checkpoint's tensors as it loads them into a model."""

from collections.abc import Callable
from functools import cache

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key


def loaded_names(model: PreTrainedModel) -> Callable[[str], str]:
    """Returns a function from a checkpoint's key to its name in `model`. Single experts are renamed, but not fused."""
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    state = model.state_dict()

    @cache
    def loaded_name(key: str) -> str:
        return rename_source_key(key, renamings, [], model.base_model_prefix, state)[0]

    return loaded_name
