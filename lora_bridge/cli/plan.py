"""`lora-bridge plan`: says whether a recipe fits some GPUs. It needs no GPU, no weights and no data."""

import argparse
import json
import math
import sys
from contextlib import redirect_stdout

from lora_bridge.errors import UserError
from lora_bridge.recipe import load_recipe
from lora_bridge.tasks import check_task_settings, task_of
from lora_bridge.terminal import show

_MAX_GPUS = 65_536


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--recipe", required=True, metavar="NAME|FILE", help="a shipped recipe or a YAML file")
    parser.add_argument("--gpus", type=int, default=1, metavar="N", help="on all nodes together (default: 1)")
    parser.add_argument("--gpu-memory", type=float, default=80, metavar="GB", help="of one GPU (default: 80)")
    parser.add_argument("--json", action="store_true", help="print the figures in bytes, as JSON")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as parallel.ep=8")


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.gpus <= _MAX_GPUS:
        raise UserError(f"--gpus must be from 1 to {_MAX_GPUS:,}, not {arguments.gpus}.")
    if not 0 < arguments.gpu_memory < math.inf:
        raise UserError(f"--gpu-memory must be a number of GB above 0, such as 80, and not {arguments.gpu_memory:g}.")
    recipe = load_recipe(arguments.recipe, arguments.overrides)
    capacity = arguments.gpu_memory * 1e9
    with redirect_stdout(sys.stderr):  # A warning must not get into the JSON.
        check_task_settings(recipe)

        from lora_bridge.planning.estimate import gigabytes
        from lora_bridge.planning.plan import Plan
        from lora_bridge.planning.settings import megatron_settings

        plan = Plan(recipe, task_of(recipe).workload, arguments.gpus)
    memory = plan.memory
    fits = memory.total <= capacity
    parts = {name: getattr(memory, name) for name in ("weights", "adapter", "activations", "cache", "total")}
    if arguments.json:
        suggestion = [] if fits else plan.suggestion(capacity)
        print(json.dumps({"fits": fits, "gpu_bytes": parts, "host_bytes": memory.host, "suggestion": suggestion}))
        return int(not fits)
    gpus = f"{arguments.gpus} GPU{'s' * (arguments.gpus > 1)} of {arguments.gpu_memory:g} GB"
    show(f"{recipe.model.path} on {gpus}: the {plan.engine} engine, {megatron_settings(recipe).describe()}.")
    notes = {"activations": "at the longest rows that the recipe allows", "total": "on each GPU"}
    if memory.cache:
        notes["cache"] = "while sampling, when there are no activations"
    for name, num_bytes in (parts | {"host memory": memory.host}).items():
        show(
            f"  {name:<12}{gigabytes(num_bytes):>10}  {notes.get(name, 'for each rank' * (name not in parts))}".rstrip()
        )
    show("It fits." if fits else f"It does not fit. {plan.advice(capacity)}")
    return int(not fits)
