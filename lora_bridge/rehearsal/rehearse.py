"""`--rehearse`: runs a recipe's parallel layout, targets and task on a miniature model, checked by an oracle."""

import os
import re
import tempfile
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from transformers import PretrainedConfig
from transformers.utils import logging as transformers_logging

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.console import log
from lora_bridge.data.check import check_data
from lora_bridge.distributed import launch_size
from lora_bridge.engines.base import Engine
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.engines.processes import EngineName, join_processes
from lora_bridge.planning.engine_choice import choose_engine
from lora_bridge.planning.settings import megatron_settings, model_source
from lora_bridge.recipe.schema import Recipe
from lora_bridge.rehearsal.miniature import miniature_config, write_miniature
from lora_bridge.rehearsal.oracle import Oracle
from lora_bridge.rehearsal.shadow import ShadowedEngine
from lora_bridge.sampling.protocol import Completion, Decoding, NextTurn, Request
from lora_bridge.tasks import task_of
from lora_bridge.tasks.protocol import Overrides
from lora_bridge.trainer.building import build_engine, build_task

_STEPS = 3
_TOLERANCE = 1e-4
_USUAL_GPU_BYTES = 80e9
# In bytes, which are the miniature's tokens. Attention on the CPU runtime and in the oracle holds a whole score matrix.
_MAX_LENGTH = 2048


def rehearse_recipe(recipe: Recipe) -> int:
    """Rehearses `recipe`, and returns the exit status: 1 if training or sampling differs from the oracle."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A rehearsal is the same on every machine.
    transformers_logging.disable_progress_bar()
    task = task_of(recipe)
    if _has_local_data(recipe):
        check_data(recipe.data, task.row_type(recipe))
    plan = choose_engine(recipe, rehearse=True, workload_of=task.workload)
    config = plan.config
    layout = megatron_settings(recipe)
    small = miniature_config(
        config, layers=_num_layers(recipe, config, layout), tp=layout.tp, cp=layout.cp, ep=layout.ep, etp=layout.etp
    )
    depth = small.get_text_config().num_hidden_layers
    log(f"Rehearsing on a random {config.model_type} of {depth} layers, in fp32 on the CPU.")
    with tempfile.TemporaryDirectory() as folder:
        write_miniature(small, Path(folder, "model"), trust_remote_code=recipe.model.trust_remote_code)
        with join_processes(plan.engine):
            faults = _train(_miniature_recipe(recipe, Path(folder)), plan.engine)
            log(f"At full size, each GPU needs {plan.memory}.")
            if plan.memory.total > _USUAL_GPU_BYTES:
                log(f"warning: That does not fit an 80 GB GPU. {plan.advice(_USUAL_GPU_BYTES)}")
            if faults:
                log(f"Rehearsal FAILED: {'; '.join(faults)}.")
            else:
                log("Rehearsal passed: training and sampling match stock transformers in one process.")
    return 1 if faults else 0


def _has_local_data(recipe: Recipe) -> bool:
    """Returns whether data.path names only files, and no Hub dataset. A missing file counts, so that it is reported."""
    paths = [source.path for source in recipe.data.sources]
    return all(
        Path(p).exists() or Path(p).is_absolute() or re.search(r"\.(jsonl?|csv|tsv|parquet|gz)$", p) for p in paths
    )


def _num_layers(recipe: Recipe, config: PretrainedConfig, layout: MegatronSettings) -> int:
    """Returns the miniature's least depth: two layers for each pipeline chunk.

    It keeps the real depth if a target or an exclusion names layers by number, or if the pipeline is split unevenly.
    """
    names_layers = any(re.search(r"\.[\d\[?]", rule) for rule in (*recipe.lora.targets, *recipe.lora.exclude))
    depth = config.get_text_config().num_hidden_layers
    return depth if names_layers or layout.splits_unevenly else 2 * layout.pp * layout.vpp


def _miniature_recipe(recipe: Recipe, folder: Path) -> Recipe:
    """Returns `recipe` for the miniature in `folder`, with a few short steps and nothing that needs a network."""
    values: dict[str, Any] = recipe.model_dump() | {"output_dir": str(folder), "log": {}}
    if not _has_local_data(recipe):
        values["data"] = {"path": "generated:mixed"}
    elif not isinstance(recipe.data.path, str):
        values["data"]["path"] = [source | {"eval_rows": 0} for source in values["data"]["path"]]
    micro_batch_size = min(recipe.train.micro_batch_size, 2)
    batch_size = min(recipe.train.batch_size, 2 * micro_batch_size * launch_size())
    no_held_out_data = {"eval_path": None, "eval_split": None, "eval_rows": None}
    for_any_task: Overrides = {
        "model": {"path": str(folder / "model"), "dtype": "float32", "revision": None},
        # The oracle cannot draw the same dropout masks, and a real adapter does not fit the miniature.
        "lora": {"dropout": 0.0, "init_from": None},
        "data": {"max_length": _MAX_LENGTH, "too_long": "truncate", "chat_template": None, **no_held_out_data},
        "train": {"steps": _STEPS, "epochs": None, "batch_size": batch_size, "micro_batch_size": micro_batch_size},
    }
    small = _overridden(Recipe.model_validate(values), for_any_task)
    return _overridden(small, task_of(recipe).miniature(small))


def _overridden(recipe: Recipe, overrides: Overrides) -> Recipe:
    values = recipe.model_dump()
    return Recipe.model_validate(values | {section: values[section] | keys for section, keys in overrides.items()})


def _train(recipe: Recipe, name: EngineName) -> list[str]:
    """Trains and samples beside the oracle, prints the comparison, and returns what is wrong."""
    with closing(build_task(recipe)) as task:
        task.shorten_rows(_MAX_LENGTH)
        engine = build_engine(recipe, name)
        shadow = ShadowedEngine(engine, Oracle(model_source(recipe.model), engine.projections))
        task.start(cast(Engine, shadow))
        start = _randomise_zeros(engine)
        for step in range(1, _STEPS + 1):
            metrics = task.train_step(step, recipe.train.lr).metrics
            log(f"step {step}/{_STEPS}  loss {metrics['loss']:.4f}  grad_norm {metrics['grad_norm']:.4f}")
    _try_sampler(shadow)

    log("Largest relative difference from stock transformers with the adapter merged in:")
    log("  " + "  ".join(f"{quantity} {error:.1e}" for quantity, error in shadow.errors.items()))
    faults = [f"{quantity} differ by {error:.1e}" for quantity, error in shadow.errors.items() if error > _TOLERANCE]
    moments = engine.optimizer_state().second_moments
    if idle := [key for key, factors in moments.items() if not (factors.a.any() and factors.b.any())]:
        faults.append(f"{idle[0]} got no gradient")
    if recipe.train.lr and all(torch.equal(factors.b, start[key].b) for key, factors in engine.weights().items()):
        faults.append("the adapter did not move")
    return faults


def _randomise_zeros(engine: Engine) -> AdapterWeights:
    """Randomises each factor that starts at zero, and returns the weights. The other would get no gradient to check."""
    weights = engine.weights()
    generator = torch.Generator().manual_seed(0)
    for projection in engine.projections:
        if factors := weights.get(projection.name):
            zero = factors.a if projection.role == "embeddings" else factors.b
            zero.normal_(std=0.1 / (factors.plan.scale * factors.plan.rank**0.5), generator=generator)
    engine.load_weights(weights)
    return weights


def _try_sampler(shadow: ShadowedEngine) -> None:
    """Samples from the trained adapter whatever the task, with prompts on both sides of the miniature's window."""
    random = np.random.default_rng(0)
    for temperature in (0.0, 0.7):
        prompts = [random.integers(3, 256, size=length) for length in (3, 21)]
        requests = [Request(prompt, seeds=[0, 1], on_turn=_second_turn) for prompt in prompts]
        shadow.sample(requests, Decoding(10, frozenset(), temperature, max_episode_tokens=20))


def _second_turn(place: int, turn: Completion) -> Future[NextTurn | None]:
    """Follows a first turn of 10 tokens with a reply and a shorter turn. A random model would never call a tool."""
    reply: Future[NextTurn | None] = Future()
    reply.set_result(NextTurn(np.arange(5, 10), max_new_tokens=3) if len(turn.token_ids) == 10 else None)
    return reply
