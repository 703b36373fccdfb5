"""Writes a merged checkpoint: the base's files with an adapter added, one shard at a time and under the same names."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.errors import UserError
from lora_bridge.families import family_of
from lora_bridge.formats.base_checkpoint import FLOAT_BYTES, INDEX_FILE, SINGLE_FILE, BaseCheckpoint
from lora_bridge.formats.files import write_json
from lora_bridge.formats.merged_files import copy_base_files, replace_card, replace_template
from lora_bridge.formats.merger import MergeErrorStats, Merger
from lora_bridge.formats.staging import require_vacant, staged_folder
from lora_bridge.formats.untying import untie_config, untie_tensors
from lora_bridge.spec import Projection


def merge_adapter(
    weights: AdapterWeights,
    projections: Sequence[Projection],
    base: Path,
    folder: Path,
    *,
    as_float32: bool = False,
    quantize: str | None = None,
    base_model: str | None = None,
    chat_template: str | None = None,
    training: dict[str, Any] | None = None,
    loaded_name: Callable[[str], str] = lambda key: key,
    on_shard: Callable[[str], None] = lambda name: None,
) -> MergeErrorStats:
    """Writes the checkpoint in `base`, with `weights` added, to the new `folder`, and returns the rounding error.

    `base_model` and the `training` record are for the model card. `chat_template` replaces the base's.
    With `quantize`, the experts are first rounded to that format, as they were in training.
    `loaded_name` is as for `Merger`.
    """
    require_vacant(folder)
    checkpoint = BaseCheckpoint(base)
    shapes = {key: stored.shape for key, stored in checkpoint.tensors.items()}
    merger = Merger(weights, family_of(checkpoint.config), projections, shapes, loaded_name)
    unties = any(factors.projection.spans_vocabulary for factors in weights.values())
    if unties:
        untie_tensors(checkpoint, merger, projections)
    changed = [p for p in projections if p.name in weights or (quantize and p.num_experts)]
    _check_every_change_fits(checkpoint, merger, changed)
    shards = checkpoint.output_shards(as_float32=as_float32)
    stats = MergeErrorStats()
    total_bytes = 0

    def merged(key: str) -> Tensor:
        tensor = checkpoint.read(key, torch.float32 if as_float32 else torch.bfloat16)
        if as_float32 and tensor.is_floating_point():
            tensor = tensor.float()
        if quantize:
            merger.round_experts(key, tensor, quantize)
        if merger.locate(key):
            merger.add_update(key, tensor, stats)
            matrices = tensor if tensor.dim() == 3 else [tensor]  # a mask of a whole stack would be large
            if not all(matrix.isfinite().all() for matrix in matrices):
                raise UserError(f"{key} is not finite in {tensor.dtype} once merged. Try --float32.")
        return tensor

    with staged_folder(folder, vacant=True) as staging:
        for name, keys in shards.items():
            try:
                tensors = {key: merged(key) for key in keys}
            finally:
                checkpoint.close_files()
            total_bytes += sum(tensor.nbytes for tensor in tensors.values())
            save_file(tensors, staging / name, {"format": "pt"})
            del tensors
            on_shard(name)
        if list(shards) != [SINGLE_FILE]:
            weight_map = {key: name for name, keys in shards.items() for key in keys}
            write_json({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, staging / INDEX_FILE)
        copy_base_files(checkpoint, staging, as_float32=as_float32)
        if unties:
            untie_config(staging)
        if chat_template is not None:
            replace_template(staging, chat_template)
        replace_card(staging, weights, base_model, training or {}, has_template=chat_template is not None)
    return stats


def _check_every_change_fits(checkpoint: BaseCheckpoint, merger: Merger, changed: Sequence[Projection]) -> None:
    """Refuses, before anything is written, a checkpoint that does not hold each changed weight once and in floats."""
    by_name = {projection.name: projection for projection in changed}
    covered: Counter[str] = Counter()
    for key, stored in checkpoint.tensors.items():
        if (location := merger.locate_any(key)) is None or location.projection.name not in by_name:
            continue
        shape = merger.expected_shape(location)
        if stored.shape != shape or stored.dtype not in FLOAT_BYTES:
            raise UserError(
                f"{key} in {checkpoint.folder} is {stored.dtype} {list(stored.shape)}, but the model's config gives "
                f"floats of shape {list(shape)}. Name an unquantised checkpoint with --base-model."
            )
        covered[location.projection.name] += math.prod(shape)
    for name, projection in by_name.items():
        if covered[name] != max(projection.num_experts, 1) * projection.out_features * projection.in_features:
            raise UserError(
                f"{checkpoint.folder} does not hold {name} once and whole under a name that we know. "
                "If transformers loads it, merge with PEFT's merge_and_unload."
            )
