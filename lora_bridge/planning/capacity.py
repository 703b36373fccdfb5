"""Judges whether a run can fit this machine, before any weights are downloaded."""

import math
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from transformers import PretrainedConfig

from lora_bridge.distributed import local_launch_size
from lora_bridge.engines.huggingface.loading import build_skeleton, load_config, loaded_bytes, parameter_counts
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.errors import UserError
from lora_bridge.models.adapted import find_sites
from lora_bridge.planning.known_models import known_config
from lora_bridge.planning.settings import model_source
from lora_bridge.recipe.schema import Recipe
from lora_bridge.spec import plan_adapters


@dataclass(frozen=True)
class Footprint:
    """The bytes that one process holds throughout a run. Activations, and a sampler's cache, come on top."""

    weights: float
    adapter_state: float

    def __str__(self) -> str:
        return f"{self.weights / 1e9:.1f} GB for weights and {self.adapter_state / 1e9:.1f} GB for adapter state"


def model_config(recipe: Recipe) -> PretrainedConfig:
    """Returns enough of the model's config to estimate its memory. The shipped recipes' models need no network."""
    known = None if recipe.model.revision or Path(recipe.model.path).exists() else known_config(recipe.model.path)
    return known or load_config(model_source(recipe.model))


def footprint(
    recipe: Recipe,
    config: PretrainedConfig,
    megatron: MegatronSettings | None,
    world_size: int,
    rollout_backend: str | None = None,
) -> Footprint:
    """Estimates what one process holds, supposing that the layers divide evenly.

    `megatron` is None on the transformers engine. `rollout_backend` is where the task's steps sample, if they do.
    """
    layout = megatron or MegatronSettings(distributed_optimizer=False)
    source = model_source(recipe.model)
    skeleton = build_skeleton(config, source)
    dense_parts = layout.tp * layout.pp
    expert_parts = layout.etp * layout.ep * layout.pp
    weights = 0.0
    if megatron is not None:
        dense, experts = parameter_counts(skeleton)
        weights += (dense / dense_parts + experts / expert_parts) * source.dtype.itemsize
    if megatron is None or rollout_backend == "local":  # The Megatron engine samples from a transformers copy.
        weights += loaded_bytes(skeleton, source)

    projections = find_sites(skeleton).projections
    plans = {} if recipe.lora.init_from else plan_adapters(recipe.lora_spec(), projections)
    adapter_state = 0.0
    for projection in projections:
        if plan := plans.get(projection.name):
            # One of a layer's two factors is replicated over TP, so TP is counted as saving nothing.
            parts = layout.pp * (layout.ep if projection.num_experts and recipe.lora.experts != "shared" else 1)
            replicas = world_size // (expert_parts if projection.num_experts else dense_parts)
            # fp32 values and gradients, and two moments that the distributed optimizer spreads over the replicas.
            moment_bytes = 8 / (max(replicas, 1) if layout.distributed_optimizer else 1)
            adapter_state += plan.num_parameters(projection) / parts * (8 + moment_bytes)
    return Footprint(weights, adapter_state)


def require_gpu(recipe: Recipe, layout: MegatronSettings) -> None:
    """Refuses a recipe that needs a GPU on a machine with none, and gives the command that rehearses it."""
    if recipe.train.require_gpu and not torch.accelerator.is_available():
        raise UserError(f"This recipe needs a GPU (train.require_gpu), and there is none. {_rehearsal_advice(layout)}")


def check_capacity(needed: Footprint, layout: MegatronSettings) -> None:
    """Refuses a run whose weights and adapter state alone are more than a GPU, or a process's share of RAM, holds."""
    local_processes = local_launch_size()
    if torch.cuda.is_available():
        if local_processes > (count := torch.cuda.device_count()):
            raise UserError(f"{local_processes} processes were started for {count} GPUs. Start one for each GPU.")
        place = "GPU"
        available = torch.cuda.get_device_properties(0).total_memory
    elif torch.accelerator.is_available():
        return
    else:
        place = "process"
        available = psutil.virtual_memory().total / local_processes
    if needed.weights + needed.adapter_state > available:
        advice = _rehearsal_advice(layout)
        raise UserError(
            f"This run needs {needed} per {place}, and this machine has {available / 1e9:.1f} GB. Spread it over "
            f"more GPUs with parallel.ep, tp or pp, or lower lora.rank. {advice}"
        )


def _rehearsal_advice(layout: MegatronSettings) -> str:
    processes = math.lcm(layout.tp * layout.pp * layout.cp, layout.etp * layout.ep * layout.pp)
    program, *arguments = sys.argv
    program = program if program.endswith("train_lora.py") else "-m lora_bridge"
    command = f"torchrun --nproc-per-node {processes} {program} {shlex.join(arguments)} --rehearse"
    return f"To try it here on a miniature of the model:\n  {command}"
