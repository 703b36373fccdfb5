"""Describes the factors to megatron-core's distributed checkpoints, so that they load at any parallel layout.

Each chunk's `sharded_state_dict` is extended, whatever its layers are. A factor is stored under the Hugging Face names
of its projections, which hold the layer's number: Megatron's own stacking of layers needs a tensor from every one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.adapters.layout import FACTORS, Factor
from lora_bridge.models.megatron.naming import delta_net_widths

_KEY_PREFIX = "lora_bridge.v1"


class _ShardedStateDict:
    """Replaces one chunk's `sharded_state_dict` method, and adds the factors to what that returns."""

    def __init__(self, chunk: Any) -> None:
        self.chunk = chunk
        self.original = chunk.sharded_state_dict
        self.is_base_only = False

    def __call__(self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None) -> dict[str, Any]:
        from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject

        entries = self.original(prefix=prefix, sharded_offsets=sharded_offsets, metadata=metadata)
        for path, adapter in self.chunk.named_modules():
            for factor in FACTORS if isinstance(adapter, Adapter) else ():
                entries[f"{prefix}{path}.lora_{factor}"] = (
                    LocalNonpersistentObject(adapter.factor(factor))
                    if self.is_base_only
                    else _describe(
                        adapter, factor, self._sections(path, adapter), self._data_parallel_rank(adapter, metadata)
                    )
                )
        return entries

    def _sections(self, path: str, adapter: Adapter) -> dict[str, int]:
        """Returns the relative sizes of B's sections, if a rank holds a slice of each and not one slice of all B."""
        layer = adapter.layout.layer
        if path.endswith(".self_attention.in_proj.adapter"):
            return delta_net_widths(self.chunk.get_submodule(path.removesuffix(".in_proj.adapter")).config)
        is_gated = layer.projections[0].leaf in ("gate_proj", "gate_up_proj") and len(layer.rows) == 2
        return {"gate": 1, "up": 1} if is_gated else {}

    def _data_parallel_rank(self, adapter: Adapter, metadata: dict | None) -> int:
        from megatron.core import parallel_state

        groups = getattr(self.chunk, "pg_collection", None)
        if adapter.layout.layer.experts:
            return (getattr(groups, "expt_dp", None) or parallel_state.get_expert_data_parallel_group()).rank()
        group = (metadata or {}).get("dp_cp_group") or getattr(groups, "dp_cp", None)
        return (group or parallel_state.get_data_parallel_group(with_context_parallel=True)).rank()


def unwrapped(chunk: Any) -> Any:
    """Returns the model inside DDP and the half-precision wrapper."""
    while isinstance(getattr(chunk, "module", None), nn.Module):
        chunk = chunk.module
    return chunk


def describe_factors_in_checkpoints(chunks: Sequence[nn.Module]) -> None:
    """Extends each chunk's `sharded_state_dict` with the factors, unless that has been done."""
    for chunk in map(unwrapped, chunks):
        if hasattr(chunk, "sharded_state_dict") and not is_adapted([chunk]):
            chunk.sharded_state_dict = _ShardedStateDict(chunk)


def is_adapted(chunks: Sequence[nn.Module]) -> bool:
    """Returns whether the model has our adapters, with no collective, also on a pipeline stage that holds none."""
    return bool(_extensions(chunks))


@contextmanager
def base_only(chunks: Sequence[nn.Module]) -> Iterator[None]:
    """Lets a checkpoint of the base model load: inside this context the factors are neither looked for nor changed."""
    extensions = _extensions(chunks)
    before = [extension.is_base_only for extension in extensions]
    for extension in extensions:
        extension.is_base_only = True
    try:
        yield
    finally:
        for extension, was_base_only in zip(extensions, before, strict=True):
            extension.is_base_only = was_base_only


def _extensions(chunks: Sequence[nn.Module]) -> list[_ShardedStateDict]:
    methods = (getattr(unwrapped(chunk), "sharded_state_dict", None) for chunk in chunks)
    return [method for method in methods if isinstance(method, _ShardedStateDict)]


def _describe(adapter: Adapter, factor: Factor, sections: dict[str, int], data_parallel_rank: int) -> Any:
    """Returns a factor's checkpoint entry. It holds the parameter itself, by which an optimizer finds the entry."""
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    layout = adapter.layout
    layer = layout.layer
    sharding = adapter.sharding
    parameter = adapter.factor(factor)
    is_shared = layout.is_shared(factor)
    parent = layout.projections[0].name.rpartition(".")[0]
    key = f"{_KEY_PREFIX}.{parent}.{'+'.join(p.leaf for p in layout.projections)}.lora_{factor}"

    parts = []  # (axis, this rank's part, number of parts)
    if layer.experts and not is_shared:
        held = len(layer.experts)
        parts.append((0, layer.experts.start // held, layer.projections[0].num_experts // held))
    if sharding.group is not None and sharding.split == ("in" if factor == "a" else "out"):
        parts.append((parameter.dim() - (1 if factor == "a" else 2), sharding.group.rank(), sharding.group.size()))
    replica = 0
    for group in sharding.replica_groups(factor, is_shared):
        replica = replica * group.size() + group.rank()
    replica_id = (0, replica, data_parallel_rank)

    role = layer.projections[0].role
    if (role, factor) in (("embeddings", "a"), ("head", "b")):
        # The vocabulary's padding is left out, so the ranks' parts are not equally large.
        offset = (0, layer.columns.start) if role == "embeddings" else (layer.rows[0].start, 0)
        whole = layout.whole_shape(factor, layer.projections[0])
        return ShardedTensor(key, parameter, parameter.dtype, tuple(parameter.shape), whole, offset, None, replica_id)
    if factor == "b" and sections:
        split = partial(_split_sections, sections, parts)
        return ShardedTensorFactory(key, parameter, split, partial(_join_sections, sections), replica_id)
    return ShardedTensor.from_rank_offsets(key, parameter, *parts, replica_id=replica_id)


def _split_sections(
    sections: dict[str, int], parts: list, key: str, b: Tensor, replica_id: Any, flattened_range: None
) -> dict[str, Any]:
    """Splits B into its sections, such as gate and up. They are sharded apart, since a rank holds a slice of each."""
    from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedTensor

    # Contiguous, since a parallel load broadcasts straight into them.
    entries = {
        name: ShardedTensor.from_rank_offsets(f"{key}.{name}", rows.contiguous(), *parts, replica_id=replica_id)
        for name, rows in _rows_by_section(sections, b.detach()).items()
    }
    # A lenient load drops what the checkpoint lacks, and Megatron fails if that leaves nothing to join.
    return {**entries, "current": LocalNonpersistentObject(b.detach())}


def _join_sections(sections: dict[str, int], loaded: dict[str, Tensor]) -> Tensor:
    """Copies the loaded sections back into B. It works in place, since some callers never look at the result."""
    b = loaded["current"]
    for name, rows in _rows_by_section(sections, b).items():
        if name in loaded:
            rows.copy_(loaded[name])
    return b


def _rows_by_section(sections: dict[str, int], b: Tensor) -> dict[str, Tensor]:
    unit = b.shape[-2] // sum(sections.values())
    return dict(zip(sections, b.split([size * unit for size in sections.values()], -2), strict=True))
