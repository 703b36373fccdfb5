"""The registry of tasks. A task says what a run trains for, and is written on the engine's four verbs alone.

To add one, write a folder like `sft/`, list its definition here, and add its name to `Recipe.task`.
This module imports no torch, so that a task's checks can refuse a recipe at once.
"""

import sys

from lora_bridge.distributed import launch_rank
from lora_bridge.recipe.schema import Recipe
from lora_bridge.tasks.distill.definition import DISTILL
from lora_bridge.tasks.dpo.definition import DPO
from lora_bridge.tasks.grpo.definition import GRPO
from lora_bridge.tasks.protocol import TaskDefinition
from lora_bridge.tasks.sft.definition import SFT
from lora_bridge.terminal import show

TASKS: dict[str, TaskDefinition] = {"sft": SFT, "grpo": GRPO, "dpo": DPO, "distill": DISTILL}


def task_of(recipe: Recipe) -> TaskDefinition:
    return TASKS[recipe.task]


def check_task_settings(recipe: Recipe) -> None:
    """Runs the checks of the recipe's task. Other tasks' keys only get a warning, so one recipe can serve several."""
    task = task_of(recipe)
    task.check(recipe)
    reported = set(task.sections)
    for name, other in TASKS.items():
        sections = [section for section in other.sections if section not in reported]
        reported.update(sections)
        keys = [f"{s}.{key}" for s in sections for key in getattr(recipe, s).model_dump(exclude_defaults=True)]
        if keys and launch_rank() == 0:
            show(f"warning: task={recipe.task} ignores {', '.join(keys)}. They are for task={name}.", file=sys.stderr)
