"""Finds the checkpoint's tensors that make up each parameter, with transformers' own table of conversions.

That table knows every layout that transformers loads: renamed tensors, one tensor for each expert, gate and up apart,
and transposed stacks.
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)


@dataclass
class StoredParameter:
    """The stored tensors behind the parameter `name`. `patterns` gives, for each one's key, its role in `converter`."""

    name: str
    converter: WeightConverter | None
    patterns: dict[str, Any] = field(default_factory=dict)

    @property
    def keeps_blocks_whole(self) -> bool:
        """Whether the conversion only joins and transposes matrices, so that it suits their block scales too."""
        operations = self.converter.operations if self.converter else []
        return all(type(operation) in (MergeModulelist, Concatenate, Transpose) for operation in operations)

    def without_optional_transposes(self) -> Self:
        """Returns this with none of the transposes that transformers makes only if a tensor's shape is wrong."""
        converter = deepcopy(self.converter)
        if converter is not None:
            converter.operations[:] = [op for op in converter.operations if not getattr(op, "check_dims", False)]
        return replace(self, converter=converter if converter and converter.operations else None)

    def assemble(self, model: PreTrainedModel, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Reads the tensors and converts them. A conversion that splits a tensor gives several parameters."""
        if self.converter is None:
            return {self.name: read(next(iter(self.patterns)))}
        converter = deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.name, key, pattern, partial(read, key))
        converted = converter.convert(self.name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def stored_parameters(model: PreTrainedModel, keys: Iterable[str]) -> list[StoredParameter]:
    """Groups a checkpoint's `keys` by parameter. It leaves out those that the model lacks, such as a vision tower's."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = model.state_dict()
    found: dict[str, StoredParameter] = {}
    for key in sorted(keys, key=dot_natural_key):  # experts are stacked in this order
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state:
            found.setdefault(name, StoredParameter(name, by_pattern.get(pattern))).patterns[key] = pattern
    return list(found.values())
