"""Writes an engine's state to a checkpoint, and loads it again. Only the first rank touches the disk."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lora_bridge.adapters.layout import FACTORS
from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.coordinator import Coordinator
from lora_bridge.engines.base import Engine
from lora_bridge.engines.protocol import OptimizerState
from lora_bridge.errors import UserError
from lora_bridge.formats.files import WEIGHTS_FILE, write_files
from lora_bridge.formats.model_cards import trained_card
from lora_bridge.formats.peft import peft_adapter
from lora_bridge.formats.reading import read_adapter
from lora_bridge.formats.replacing import staged_adapter
from lora_bridge.formats.staging import staged_folder
from lora_bridge.recipe.schema import Recipe
from lora_bridge.run_dir.folder import sync_logs, writing_to
from lora_bridge.run_dir.history import Checkpoint, amend_manifest, checkpoint_folder, keep_newest
from lora_bridge.run_dir.manifest import BestResult, Manifest, RunIdentity, write_manifest
from lora_bridge.run_dir.training_record import training_record
from lora_bridge.spec import is_moe

_FIRST_MOMENTS_FILE = "first_moments.safetensors"
_SECOND_MOMENTS_FILE = "second_moments.safetensors"


def write_adapter(
    weights: AdapterWeights,
    folder: Path,
    recipe: Recipe,
    engine: Engine,
    chat_template: str | None,
    step: int | None = None,
) -> None:
    """Writes one of the engine's adapters as a PEFT folder with a card. `step` is None outside a recipe's run."""
    adapter = peft_adapter(weights, recipe.model.path, moe_model=is_moe(engine.projections))
    adapter = replace(adapter, chat_template=chat_template).with_training(training_record(recipe, step))
    if recipe.model.revision is not None:
        adapter.config["revision"] = recipe.model.revision
    with staged_adapter(folder) as staging:
        write_files(adapter, staging, trained_card(weights, adapter))


def is_finite(weights: AdapterWeights) -> bool:
    return all(tensor.isfinite().all() for _, tensor in _tensors(weights))


class Checkpointer:
    """Saves and restores the default adapter, its optimizer state, and the weights of the task's `other_adapters`.

    Every rank makes the same calls. `step` and `last_good_step` are those of the newest checkpoint, or 0.
    """

    def __init__(
        self,
        recipe: Recipe,
        run: RunIdentity,
        engine: Engine,
        other_adapters: Sequence[str],
        ranks: Coordinator,
        chat_template: str | None = None,
    ) -> None:
        self.recipe = recipe
        self.run = run
        self.engine = engine
        self.ranks = ranks
        self.chat_template = chat_template
        self.step = self.last_good_step = 0
        self._other_adapters = {f"{name}.safetensors": name for name in other_adapters}

    def save(self, step: int, last_good_step: int, best: BestResult | None = None) -> None:
        weights = self.engine.weights()
        optimizer = self.engine.optimizer_state()
        other_files = {_FIRST_MOMENTS_FILE: optimizer.first_moments, _SECOND_MOMENTS_FILE: optimizer.second_moments}
        other_files |= {file: self.engine.weights(name) for file, name in self._other_adapters.items()}
        manifest = Manifest(
            step=step, last_good_step=last_good_step, num_updates=optimizer.num_updates, run=self.run, best=best
        )
        self.ranks.on_first(lambda: self._write(manifest, weights, other_files))
        self.step = step
        self.last_good_step = last_good_step

    def amend(self, best: BestResult | None) -> None:
        """Records an evaluation of the newest checkpoint's step that came after it was saved."""
        output_dir = Path(self.recipe.output_dir)
        folder = checkpoint_folder(output_dir, self.step)

        def write() -> None:
            with writing_to(output_dir):
                amend_manifest(folder, best=best, run=self.run)

        self.ranks.on_first(write)

    def restore(self, checkpoint: Checkpoint) -> None:
        folder = checkpoint.folder
        manifest = checkpoint.manifest
        for file, name in self._other_adapters.items():
            if file in manifest.files:
                self.engine.load_weights(self._load(folder / file, self.engine.weights(name)), name)
        like = self.engine.weights()
        self.engine.load_weights(self._load(folder / WEIGHTS_FILE, like))
        first = self._load(folder / _FIRST_MOMENTS_FILE, like)
        second = self._load(folder / _SECOND_MOMENTS_FILE, like)
        self.engine.load_optimizer_state(OptimizerState(first, second, manifest.num_updates))
        self.step = manifest.step
        self.last_good_step = manifest.last_good_step

    def _write(self, manifest: Manifest, weights: AdapterWeights, other_files: Mapping[str, AdapterWeights]) -> None:
        if not is_finite(weights):
            raise UserError(f"The adapter has overflowed by step {manifest.step}, and is not saved. Lower train.lr.")
        output_dir = Path(self.recipe.output_dir)
        with writing_to(output_dir):
            sync_logs(output_dir)  # A checkpoint must not outlive the lines of the steps that it covers.
            with staged_folder(checkpoint_folder(output_dir, manifest.step)) as staging:
                write_adapter(weights, staging, self.recipe, self.engine, self.chat_template, manifest.step)
                for name, values in other_files.items():
                    save_file({key: tensor.contiguous() for key, tensor in _tensors(values)}, staging / name)
                write_manifest(staging, manifest)
            keep_newest(output_dir, self.recipe.train.keep_checkpoints)

    def _load(self, path: Path, like: AdapterWeights) -> AdapterWeights:
        """Has the first rank read a file with the shapes of `like`, and returns its values on every rank."""
        values = {name: replace(f, a=_blank(f.a), b=_blank(f.b)) for name, f in like.items()}
        tensors = dict(_tensors(values))
        self.ranks.on_first(lambda: _read_into(tensors, path, like))
        for tensor in tensors.values():
            self.ranks.world.broadcast_(tensor)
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
