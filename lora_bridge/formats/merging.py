"""Writes a merged checkpoint: the base's files with an adapter added, one shard at a time and under the same names."""

import math
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.errors import UserError
from lora_bridge.families import family_of
from lora_bridge.formats.base_checkpoint import FLOAT_BYTES, INDEX_FILE, SINGLE_FILE, BaseCheckpoint
from lora_bridge.formats.files import CONFIG_FILE, write_json
from lora_bridge.formats.merger import MergeErrorStats, Merger
from lora_bridge.formats.staging import require_vacant, staged_folder
from lora_bridge.spec import Projection

# Weights in any format would be stale beside the merged ones.
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".index.json")
_TEMPLATES_FOLDER = "additional_chat_templates"


def merge_adapter(
    weights: AdapterWeights,
    projections: Sequence[Projection],
    base: Path,
    folder: Path,
    *,
    as_float32: bool = False,
    on_shard: Callable[[str], None] = lambda name: None,
) -> MergeErrorStats:
    """Writes the checkpoint in `base`, with `weights` added, to the new `folder`, and returns the rounding error."""
    require_vacant(folder)
    checkpoint = BaseCheckpoint(base)
    shapes = {key: stored.shape for key, stored in checkpoint.tensors.items()}
    merger = Merger(weights, family_of(checkpoint.config), projections, shapes)
    _check_every_update_fits(checkpoint, merger, weights)
    shards = checkpoint.output_shards(as_float32=as_float32)
    stats = MergeErrorStats()
    total_bytes = 0

    def merged(key: str) -> Tensor:
        tensor = checkpoint.read(key)
        if as_float32 and tensor.is_floating_point():
            tensor = tensor.float()
        if merger.locate(key):
            merger.add_update(key, tensor, stats)
            matrices = tensor if tensor.dim() == 3 else [tensor]  # a mask of a whole stack would be large
            if not all(matrix.isfinite().all() for matrix in matrices):
                raise UserError(f"{key} is not finite in {tensor.dtype} once merged. Try --float32.")
        return tensor

    with staged_folder(folder) as staging:
        for name, keys in shards.items():
            tensors = {key: merged(key) for key in keys}
            total_bytes += sum(tensor.nbytes for tensor in tensors.values())
            save_file(tensors, staging / name, {"format": "pt"})
            del tensors
            on_shard(name)
        if list(shards) != [SINGLE_FILE]:
            weight_map = {key: name for name, keys in shards.items() for key in keys}
            write_json({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, staging / INDEX_FILE)
        _copy_other_files(checkpoint, staging, as_float32=as_float32)
    return stats


def _check_every_update_fits(checkpoint: BaseCheckpoint, merger: Merger, weights: AdapterWeights) -> None:
    """Refuses, before anything is written, a checkpoint that does not hold each adapted weight once and in floats."""
    covered: Counter[str] = Counter()
    for key, stored in checkpoint.tensors.items():
        if (location := merger.locate(key)) is None:
            continue
        shape = merger.expected_shape(location)
        if stored.shape != shape or stored.dtype not in FLOAT_BYTES:
            raise UserError(
                f"{key} in {checkpoint.folder} is {stored.dtype} {list(stored.shape)}, but the model's config gives "
                f"floats of shape {list(shape)}. Name an unquantised checkpoint with --base-model."
            )
        covered[location.projection.name] += math.prod(shape)
    for name, factors in weights.items():
        projection = factors.projection
        if covered[name] != max(projection.num_experts, 1) * projection.out_features * projection.in_features:
            raise UserError(
                f"{checkpoint.folder} does not hold {name} once and whole under a name that we know. "
                "If transformers loads it, merge with PEFT's merge_and_unload."
            )


def _copy_other_files(checkpoint: BaseCheckpoint, folder: Path, *, as_float32: bool) -> None:
    """Copies the config, the tokenizer and the like, and records the new dtype if the merge has changed it."""
    for path in checkpoint.folder.iterdir():
        # With an adapter's config beside them, transformers would add that adapter to the merged weights.
        is_skipped = path.name.endswith(_WEIGHT_SUFFIXES) or path.name.startswith(".") or path.name == CONFIG_FILE
        if path.is_file() and not is_skipped:
            shutil.copyfile(path, folder / path.name)
        elif path.name == _TEMPLATES_FOLDER:
            shutil.copytree(path, folder / path.name, copy_function=shutil.copyfile)
    if checkpoint.is_mxfp4 or as_float32:
        config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
        dtype = "float32" if as_float32 else "bfloat16"
        config |= {key: dtype for key in ("dtype", "torch_dtype") if key == "dtype" or key in config}
        write_json(config, folder / "config.json")
