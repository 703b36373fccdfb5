"""Judges whether a run can fit this machine, before any weights are downloaded."""

import math
import shlex
import sys

import psutil
import torch

from lora_bridge.console import log
from lora_bridge.distributed import local_launch_size
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.errors import UserError
from lora_bridge.planning.estimate import gigabytes
from lora_bridge.planning.plan import Plan
from lora_bridge.recipe.schema import Recipe


def require_gpu(recipe: Recipe, layout: MegatronSettings) -> None:
    """Refuses a recipe that needs a GPU on a machine with none, and gives the command that rehearses it."""
    if recipe.train.require_gpu and not torch.accelerator.is_available():
        raise UserError(f"This recipe needs a GPU (train.require_gpu), and there is none. {_rehearsal_advice(layout)}")


def check_capacity(plan: Plan, layout: MegatronSettings) -> None:
    """Refuses a run whose weights and adapter state alone are more than a GPU, or a process's share of RAM, holds.

    If only the whole estimate is, it warns: the rows may be shorter than the recipe allows.
    """
    needed = plan.memory
    local_processes = local_launch_size()
    host = psutil.virtual_memory().total / local_processes
    if torch.cuda.is_available():
        if local_processes > (count := torch.cuda.device_count()):
            raise UserError(f"{local_processes} processes were started for {count} GPUs. Start one for each GPU.")
        place = "GPU"
        available = torch.cuda.get_device_properties(0).total_memory
    elif torch.accelerator.is_available():
        return
    else:
        place = "process"
        available = host
    shortage = f"Each {place} needs up to {needed}. This machine has {gigabytes(available)}."
    if needed.weights + needed.adapter > available:
        raise UserError(f"{shortage} {plan.advice(available)}\n{_rehearsal_advice(layout)}")
    if needed.total > available:
        log(f"warning: The longest rows that the recipe allows may not fit. {shortage} {plan.advice(available)}")
    if place == "GPU" and needed.host > host:
        log(f"warning: Each rank needs up to {gigabytes(needed.host)} of host memory, and has {gigabytes(host)}.")


def _rehearsal_advice(layout: MegatronSettings) -> str:
    processes = math.lcm(layout.tp * layout.pp * layout.cp, layout.etp * layout.ep * layout.pp)
    program, *arguments = sys.argv
    program = program if program.endswith("train_lora.py") else "-m lora_bridge"
    command = f"torchrun --nproc-per-node {processes} {program} {shlex.join(arguments)} --rehearse"
    return f"To try it here on a miniature of the model:\n  {command}"
