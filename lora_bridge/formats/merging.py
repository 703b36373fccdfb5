"""Adding an adapter to its base model's checkpoint, one shard at a time and in the checkpoint's own layout.

Shapes: E experts, R rank, I input features, O output features.
"""

import math
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights, Factors
from lora_bridge.errors import UserError
from lora_bridge.formats.checkpoint import FLOAT_BYTES, INDEX_FILE, SINGLE_FILE, Checkpoint
from lora_bridge.formats.files import CONFIG_FILE, write_json
from lora_bridge.formats.names import Place, Places, holds_experts_transposed, interleaves_gate_and_up, split_gate_up
from lora_bridge.formats.staging import require_vacant, staged_folder
from lora_bridge.spec import Projection

# Weights in any format would be stale beside the merged ones.
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".index.json")
_TEMPLATES_FOLDER = "additional_chat_templates"


@dataclass
class Survival:
    """Sums that compare the change in the stored weights with the update that the adapter asks for."""

    wanted: float = 0.0
    overlap: float = 0.0
    missed: float = 0.0

    @property
    def kept(self) -> float:
        """The share of the update that is present: the change's component along it."""
        return self.overlap / self.wanted if self.wanted else 1.0

    @property
    def error(self) -> float:
        """The norm of the rounding error, as a share of the update's."""
        return math.sqrt(self.missed / self.wanted) if self.wanted else 0.0

    def add(self, update: Tensor, change: Tensor) -> None:
        self.wanted += update.square().sum().item()
        self.overlap += (update * change).sum().item()
        self.missed += (change - update).square().sum().item()


def merge_adapter(
    weights: AdapterWeights,
    projections: Sequence[Projection],
    base: Path,
    folder: Path,
    *,
    as_float32: bool = False,
    on_shard: Callable[[str], None] = lambda name: None,
) -> Survival:
    """Writes the checkpoint in `base`, with `weights` added, to the new `folder`."""
    require_vacant(folder)
    checkpoint = Checkpoint(base)
    model_type = checkpoint.config.get("model_type")
    places, transposed = _plan(checkpoint, weights, Places(projections))
    shards = checkpoint.shards(as_float32=as_float32)
    survival, total_bytes = Survival(), 0

    def merged(key: str) -> Tensor:
        tensor = checkpoint.read(key)
        if as_float32 and tensor.is_floating_point():
            tensor = tensor.float()
        if place := places.get(key):
            stored = tensor.mT if transposed and tensor.dim() == 3 else tensor
            updates = _updates(weights[place.projection.name], place, interleaves_gate_and_up(model_type))
            for weight_OI, update_OI in zip(stored if stored.dim() == 3 else [stored], updates, strict=True):
                before_OI = weight_OI.to(torch.promote_types(weight_OI.dtype, torch.float32), copy=True)
                weight_OI.copy_(before_OI + update_OI)
                if not weight_OI.isfinite().all():
                    raise UserError(f"{key} is not finite in {tensor.dtype} once merged. Try --float32.")
                survival.add(update_OI, weight_OI - before_OI)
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
        _copy_the_rest(checkpoint, staging, as_float32=as_float32)
    return survival


def _plan(checkpoint: Checkpoint, weights: AdapterWeights, known: Places) -> tuple[dict[str, Place], bool]:
    """Where each update goes, and whether stacked experts are stored as [E, I, O]."""
    every = {key: place for key in checkpoint.tensors if (place := known.find(key.removesuffix(".weight")))}
    # Square stacks do not show their orientation, but the other projection of the same experts does.
    hints = (
        stack[1] == p.in_features
        for key, place in every.items()
        if len(stack := checkpoint.tensors[key].shape) == 3 and (p := place.projection).in_features != p.out_features
    )
    transposed = next(hints, holds_experts_transposed(checkpoint.config.get("model_type")))
    places = {key: place for key, place in every.items() if place.projection.name in weights}
    covered: Counter[str] = Counter()
    for key, place in places.items():
        projection, stored = place.projection, checkpoint.tensors[key]
        shape: tuple[int, ...] = (projection.out_features // (2 if place.half else 1), projection.in_features)
        if projection.num_experts and place.expert is None:
            shape = (projection.num_experts, *(reversed(shape) if transposed else shape))
        if stored.shape != shape or stored.dtype not in FLOAT_BYTES:
            raise UserError(
                f"{key} in {checkpoint.folder} is {stored.dtype} {list(stored.shape)}, but the model's config gives "
                f"floats of shape {list(shape)}. Name an unquantised checkpoint with --base-model."
            )
        covered[projection.name] += math.prod(shape)
    for name, factors in weights.items():
        projection = factors.projection
        if covered[name] != max(projection.num_experts, 1) * projection.out_features * projection.in_features:
            raise UserError(
                f"{checkpoint.folder} does not hold {name} once and whole under a name that we know. "
                "If transformers loads it, merge with PEFT's merge_and_unload."
            )
    return places, transposed


def _updates(factors: Factors, place: Place, interleaved: bool) -> Iterator[Tensor]:
    """One matrix at a time, so that fp32 copies stay small beside a stack of experts."""
    if not factors.projection.num_experts:
        yield factors.plan.scale * factors.b @ factors.a
        return
    a_ERI, b_EOR = factors.per_expert("a"), factors.per_expert("b")
    if place.half:
        b_EOR = split_gate_up(b_EOR, interleaved=interleaved)[place.half == "up"]
    for expert in range(len(a_ERI)) if place.expert is None else [place.expert]:
        yield factors.plan.scale * b_EOR[expert] @ a_ERI[expert]


def _copy_the_rest(checkpoint: Checkpoint, folder: Path, *, as_float32: bool) -> None:
    for path in checkpoint.folder.iterdir():
        # With an adapter's config beside them, transformers would add that adapter to the merged weights.
        is_left = path.name.endswith(_WEIGHT_SUFFIXES) or path.name.startswith(".") or path.name == CONFIG_FILE
        if path.is_file() and not is_left:
            shutil.copyfile(path, folder / path.name)
        elif path.name == _TEMPLATES_FOLDER:
            shutil.copytree(path, folder / path.name, copy_function=shutil.copyfile)
    if checkpoint.is_mxfp4 or as_float32:
        config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
        dtype = "float32" if as_float32 else "bfloat16"
        config |= {key: dtype for key in ("dtype", "torch_dtype") if key == "dtype" or key in config}
        write_json(config, folder / "config.json")
