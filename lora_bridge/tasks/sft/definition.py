"""SFT's entry in the registry of tasks. No torch."""

import sys

from lora_bridge.data.sft import SFT_ROWS
from lora_bridge.recipe.schema import Recipe
from lora_bridge.recipe.workload import Workload
from lora_bridge.tasks.protocol import Overrides, Task, TaskContext, TaskDefinition


def _build(recipe: Recipe, context: TaskContext) -> Task:
    from lora_bridge.tasks.sft.task import SftTask

    return SftTask(recipe, context)


def _miniature(recipe: Recipe) -> Overrides:
    # The cut of data.max_length keeps a row's start, which may be all prompt. `SftTask.shorten_rows` cuts instead.
    return {"data": {"max_length": sys.maxsize}}


SFT = TaskDefinition(
    build=_build,
    row_type=lambda recipe: SFT_ROWS,
    workload=lambda recipe: Workload(answer_tokens=recipe.data.max_length),
    miniature=_miniature,
)
