"""Whether a run can fit this machine, judged before any weights are downloaded."""

import math
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from lora_bridge.engines.huggingface.loading import build_skeleton, load_config
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.errors import UserError
from lora_bridge.models.adapted import find_sites
from lora_bridge.models.huggingface.mxfp4 import is_mxfp4
from lora_bridge.planning.known_models import known_config
from lora_bridge.recipe.schema import ModelSection, Recipe
from lora_bridge.spec import plan_adapters

_MXFP4_BYTES = 17 / 32  # a value's share of a block and its scale


@dataclass(frozen=True)
class Footprint:
    """Bytes per process. Activations, and a sampler's cache, come on top."""

    weights: float
    adapter_state: float

    def __str__(self) -> str:
        return f"{self.weights / 1e9:.1f} GB for weights and {self.adapter_state / 1e9:.1f} GB for adapter state"


def model_source(model: ModelSection) -> ModelSource:
    return ModelSource(
        model.path, getattr(torch, model.dtype), model.revision, model.trust_remote_code, model.keep_packed
    )


def model_config(recipe: Recipe) -> Any:
    """Enough of the config to size the model. Those of the shipped recipes need no network."""
    known = None if recipe.model.revision or Path(recipe.model.path).exists() else known_config(recipe.model.path)
    return known or load_config(model_source(recipe.model))


def footprint(recipe: Recipe, config: Any, megatron: MegatronSettings | None, world_size: int) -> Footprint:
    """Supposes that the layers divide evenly. `megatron` is None on the transformers engine."""
    layout = megatron or MegatronSettings(distributed_optimizer=False)
    skeleton = build_skeleton(config, model_source(recipe.model))
    dense_parts, expert_parts = layout.tp * layout.pp, layout.etp * layout.ep * layout.pp
    itemsize = getattr(torch, recipe.model.dtype).itemsize
    experts = sum(parameter.numel() for parameter in skeleton.parameters() if parameter.dim() == 3)
    dense = sum(parameter.numel() for parameter in skeleton.parameters()) - experts
    whole_copy = dense * itemsize + experts * (
        _MXFP4_BYTES if is_mxfp4(config) and recipe.model.keep_packed else itemsize
    )
    weights = whole_copy
    if megatron is not None:
        has_sampler = recipe.task == "grpo" and recipe.rollout.backend == "local"
        weights = (dense / dense_parts + experts / expert_parts) * itemsize + has_sampler * whole_copy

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
    if recipe.train.require_gpu and not torch.accelerator.is_available():
        raise UserError(f"This recipe needs a GPU (train.require_gpu), and there is none. {_rehearsal_advice(layout)}")


def check_capacity(recipe: Recipe, config: Any, megatron: MegatronSettings | None, world_size: int) -> None:
    needed, local_processes = footprint(recipe, config, megatron, world_size), int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    if torch.cuda.is_available():
        if local_processes > (count := torch.cuda.device_count()):
            raise UserError(f"{local_processes} processes were started for {count} GPUs. Start one for each GPU.")
        place, available = "GPU", torch.cuda.get_device_properties(0).total_memory
    elif torch.accelerator.is_available():
        return
    else:
        place, available = "process", psutil.virtual_memory().total / local_processes
    if needed.weights + needed.adapter_state > available:
        advice = _rehearsal_advice(megatron or MegatronSettings())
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
