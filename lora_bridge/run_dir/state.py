"""Moving an engine's and a task's state into a checkpoint and back. Only the first rank touches the disk."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lora_bridge.adapters.layout import FACTORS
from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.engines.protocol import Engine, OptimizerState
from lora_bridge.errors import UserError
from lora_bridge.formats.files import WEIGHTS_FILE
from lora_bridge.formats.peft import is_in_moe_block, write_peft
from lora_bridge.formats.reading import read_adapter
from lora_bridge.formats.staging import staged_folder
from lora_bridge.models.adapted import find_sites
from lora_bridge.recipe.schema import Recipe
from lora_bridge.run_dir.folder import sync_logs, writing_to
from lora_bridge.run_dir.history import Checkpoint, checkpoint_folder, keep_newest
from lora_bridge.run_dir.manifest import Manifest, RunIdentity, write_manifest
from lora_bridge.tasks.protocol import Task
from lora_bridge.trainer.ranks import Ranks

_FIRST_MOMENTS_FILE = "first_moments.safetensors"
_SECOND_MOMENTS_FILE = "second_moments.safetensors"
_REFERENCE_FILE = "reference.safetensors"


class Checkpointer:
    """Every rank makes the same calls. `step` and `last_good_step` are those of the newest checkpoint, or 0."""

    def __init__(self, recipe: Recipe, run: RunIdentity, engine: Engine, task: Task, ranks: Ranks) -> None:
        self.recipe, self.run, self.engine, self.task, self.ranks = recipe, run, engine, task, ranks
        self.is_moe = any(map(is_in_moe_block, find_sites(engine.chunks).projections))
        self.step = self.last_good_step = 0

    def save(self, step: int, last_good_step: int) -> None:
        weights, optimizer = self.engine.weights(), self.engine.optimizer_state()
        manifest = Manifest(step=step, last_good_step=last_good_step, num_updates=optimizer.num_updates, run=self.run)
        self.ranks.on_first(lambda: self._write(manifest, weights, optimizer))
        self.step, self.last_good_step = step, last_good_step

    def restore(self, checkpoint: Checkpoint) -> None:
        like, manifest = self.engine.weights(), checkpoint.manifest

        def load(name: str) -> AdapterWeights:
            return self._load(checkpoint.folder / name, like)

        if _REFERENCE_FILE in manifest.files:
            self.task.reference = load(_REFERENCE_FILE)
        self.engine.load_weights(load(WEIGHTS_FILE))
        moments = load(_FIRST_MOMENTS_FILE), load(_SECOND_MOMENTS_FILE)
        self.engine.load_optimizer_state(OptimizerState(*moments, manifest.num_updates))
        self.step, self.last_good_step = manifest.step, manifest.last_good_step

    def _write(self, manifest: Manifest, weights: AdapterWeights, optimizer: OptimizerState) -> None:
        if not all(tensor.isfinite().all() for _, tensor in _tensors(weights)):
            raise UserError(f"The adapter has overflowed by step {manifest.step}, and is not saved. Lower train.lr.")
        beside_adapter = {_FIRST_MOMENTS_FILE: optimizer.first_moments, _SECOND_MOMENTS_FILE: optimizer.second_moments}
        if self.task.reference is not None:
            beside_adapter[_REFERENCE_FILE] = self.task.reference
        output_dir = Path(self.recipe.output_dir)
        with writing_to(output_dir):
            sync_logs(output_dir)  # A checkpoint must not outlive the lines of the steps that it covers.
            with staged_folder(checkpoint_folder(output_dir, manifest.step)) as staging:
                model = self.recipe.model
                write_peft(weights, staging, model.path, moe_model=self.is_moe, revision=model.revision)
                for name, values in beside_adapter.items():
                    save_file({key: tensor.contiguous() for key, tensor in _tensors(values)}, staging / name)
                write_manifest(staging, manifest)
            keep_newest(output_dir, self.recipe.train.keep_checkpoints)

    def _load(self, path: Path, like: AdapterWeights) -> AdapterWeights:
        values = {name: replace(f, a=_blank(f.a), b=_blank(f.b)) for name, f in like.items()}
        tensors = dict(_tensors(values))
        self.ranks.on_first(lambda: _read_into(tensors, path, like))
        for tensor in tensors.values():
            self.ranks.copy_from_first(tensor)
        return values


def _tensors(weights: AdapterWeights) -> Iterator[tuple[str, Tensor]]:
    for name in sorted(weights):
        for factor in FACTORS:
            yield f"{name}.{factor}", weights[name].factor(factor)


def _blank(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=torch.float32, device="cpu")


def _read_into(tensors: Mapping[str, Tensor], path: Path, like: AdapterWeights) -> None:
    if path.name == WEIGHTS_FILE:
        saved = dict(_tensors(read_adapter(path.parent, [factors.projection for factors in like.values()])))
    else:
        saved = load_file(path)
    if misfits := {(key, x.shape) for key, x in saved.items()} ^ {(key, x.shape) for key, x in tensors.items()}:
        raise UserError(f"{path} does not fit this adapter, at {min(misfits)[0]}. Choose another output_dir.")
    for key, tensor in tensors.items():
        tensor.copy_(saved[key])
