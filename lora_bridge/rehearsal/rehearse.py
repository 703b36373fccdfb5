"""`--rehearse`: the recipe's layout, targets and task on a miniature of its model, checked against one process."""

import os
import re
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from lora_bridge.console import log
from lora_bridge.data.check import check_data
from lora_bridge.data.sample import Sample
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.huggingface.loading import load_model
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.planning.capacity import footprint, model_config, model_source
from lora_bridge.planning.engine_choice import EngineName, choose_engine, join_processes, megatron_settings, world_size
from lora_bridge.recipe.schema import Recipe
from lora_bridge.rehearsal.miniature import miniature_config, write_miniature
from lora_bridge.rehearsal.shadow import ShadowedEngine
from lora_bridge.tasks.sft import SftTask
from lora_bridge.trainer.building import build_engine, build_task, engine_settings, recipe_injector

_STEPS = 3
_TOLERANCE = 1e-4
# In bytes, which are the miniature's tokens. The CPU stand-in for attention holds a whole score matrix.
_MAX_LENGTH = 2048


def rehearse_recipe(recipe: Recipe) -> int:
    """Returns the exit status: 1 if the layout does not compute what one process does."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a rehearsal is the same on every machine
    transformers_logging.disable_progress_bar()
    if _has_local_data(recipe):
        check_data(recipe.data, recipe.task)
    name, config, layout = choose_engine(recipe, rehearse=True), model_config(recipe), megatron_settings(recipe)
    needed = footprint(recipe, config, layout if name == "megatron" else None, world_size())
    small = miniature_config(
        config, layers=_layers(recipe, config, layout), tp=layout.tp, cp=layout.cp, ep=layout.ep, etp=layout.etp
    )
    log(f"Rehearsing on a random {config.model_type} of {small.num_hidden_layers} layers, in fp32 on the CPU.")
    with tempfile.TemporaryDirectory() as folder:
        write_miniature(small, Path(folder, "model"), trust_remote_code=recipe.model.trust_remote_code)
        with join_processes(name):
            faults = _train(_miniature_recipe(recipe, Path(folder)), name)
            log(f"At full size, each GPU needs {needed}, and room for activations.")
            log(
                f"Rehearsal FAILED: {'; '.join(faults)}."
                if faults
                else "Rehearsal passed: the layout matches one process."
            )
    return 1 if faults else 0


def _has_local_data(recipe: Recipe) -> bool:
    """A Hub name has one slash at most and no file ending. A missing file counts, so that it is reported."""
    path = recipe.data.path
    return Path(path).exists() or Path(path).is_absolute() or bool(re.search(r"\.(jsonl?|csv|tsv|parquet|gz)$", path))


def _layers(recipe: Recipe, config: Any, layout: MegatronSettings) -> int:
    """Two a pipeline chunk, unless the recipe counts on the real number."""
    names_layers = any(re.search(r"\.[\d\[?]", rule) for rule in (*recipe.lora.targets, *recipe.lora.exclude))
    return config.num_hidden_layers if names_layers or layout.splits_unevenly else 2 * layout.pp * layout.vpp


def _miniature_recipe(recipe: Recipe, folder: Path) -> Recipe:
    values = recipe.model_dump()
    values["output_dir"] = str(folder)
    values["model"] |= {"path": str(folder / "model"), "dtype": "float32", "revision": None}
    # No two layouts draw the same dropout masks, and a real adapter does not fit the miniature.
    values["lora"] |= {"dropout": 0.0, "init_from": None}
    if not _has_local_data(recipe):
        values["data"] = {"path": "generated:mixed"}
    # SFT's own cut keeps a row's start, which may be all prompt. Its rows are cut as they are read instead.
    max_length = sys.maxsize if recipe.task == "sft" else _MAX_LENGTH
    values["data"] |= {"max_length": max_length, "too_long": "truncate", "chat_template": None}
    values["data"] |= {"eval_path": None, "eval_split": None, "eval_rows": None}
    micro_batch_size = min(recipe.train.micro_batch_size, 2)
    batch_size = min(recipe.train.batch_size, 2 * micro_batch_size * world_size())
    values["train"] |= {"steps": _STEPS, "batch_size": batch_size, "micro_batch_size": micro_batch_size}
    values["log"] = {}
    if recipe.task == "grpo":
        # A random model earns no real reward, and no server knows the miniature.
        values["grpo"] |= {"reward": "checksum", "group_size": min(recipe.grpo.group_size, 4), "mask_truncated": False}
        values["rollout"] |= {"backend": "local", "url": None, "max_new_tokens": min(recipe.rollout.max_new_tokens, 12)}
        values["train"] |= {"batch_size": max(min(batch_size, 4), recipe.grpo.num_mini_batches)}
    return Recipe.model_validate(values)


def _last_window(sample: Sample) -> Sample:
    """At most `_MAX_LENGTH` tokens, with the last supervised one among them."""
    end = max(_MAX_LENGTH, len(sample) - int(sample.supervised[::-1].argmax()))
    supervised = sample.supervised[end - _MAX_LENGTH : end].copy()
    supervised[0] = False
    return Sample(sample.token_ids[end - _MAX_LENGTH : end], supervised)


def _train(recipe: Recipe, name: EngineName) -> list[str]:
    """Prints the comparison, and returns what is wrong."""
    with closing(build_task(recipe)) as task:
        if isinstance(task, SftTask):
            task.data = replace(task.data, train=task.data.train.map(_last_window))
        model = load_model(model_source(recipe.model), torch.device("cpu"))
        oracle = TransformersEngine(model, recipe_injector(recipe, show=False), engine_settings(recipe), alone=True)
        engine = ShadowedEngine(build_engine(recipe, name), oracle)
        task.start(engine)
        start = engine.start_from_random_b()
        for step in range(1, _STEPS + 1):
            metrics = task.train_step(step, recipe.train.lr).metrics
            log(f"step {step}/{_STEPS}  loss {metrics['loss']:.4f}  grad_norm {metrics['grad_norm']:.4f}")

    log("Largest relative difference from a one-process transformers run:")
    log("  " + "  ".join(f"{figure} {error:.1e}" for figure, error in engine.errors.items()))
    faults = [f"{figure} differ by {error:.1e}" for figure, error in engine.errors.items() if not error <= _TOLERANCE]
    weights, moments = engine.weights(), engine.optimizer_state().second_moments
    if idle := [key for key, factors in moments.items() if not (factors.a.any() and factors.b.any())]:
        faults.append(f"{idle[0]} got no gradient")
    if recipe.train.lr and all(torch.equal(factors.b, start[key].b) for key, factors in weights.items()):
        faults.append("the adapter did not move")
    return faults
