"""DPO's entry in the registry of tasks. No torch."""

import sys

from lora_bridge.data.pairs import PAIR_ROWS
from lora_bridge.recipe.schema import Recipe
from lora_bridge.recipe.workload import Workload
from lora_bridge.tasks.protocol import Overrides, Task, TaskContext, TaskDefinition


def _build(recipe: Recipe, context: TaskContext) -> Task:
    from lora_bridge.tasks.dpo.task import DpoTask

    return DpoTask(recipe, context)


def _workload(recipe: Recipe) -> Workload:
    # At worst the prompt is short, and each of the two answers fills the row.
    return Workload(
        answer_tokens=recipe.data.max_length,
        group_size=2,
        keeps_groups_whole=True,
        num_frozen_adapters=bool(recipe.lora.init_from),
    )


def _miniature(recipe: Recipe) -> Overrides:
    # The rows that a rehearsal takes in place of a Hub data set are no pairs.
    path = "generated:replies" if recipe.data.path == "generated:mixed" else recipe.model_dump()["data"]["path"]
    # The cut of data.max_length keeps a row's start, which may be all prompt. `DpoTask.shorten_rows` cuts instead.
    return {"data": {"path": path, "max_length": sys.maxsize}}


DPO = TaskDefinition(
    build=_build,
    row_type=lambda recipe: PAIR_ROWS,
    workload=_workload,
    miniature=_miniature,
    sections=("dpo",),
    best_metric_keys=("dpo.beta",),
)
