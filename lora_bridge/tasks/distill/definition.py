"""Distillation's entry in the registry of tasks, with its checks for settings that contradict each other. No torch."""

from dataclasses import replace

from lora_bridge.data.bare_prompts import BARE_PROMPT_ROWS
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import Recipe
from lora_bridge.recipe.workload import Workload
from lora_bridge.tasks.protocol import Overrides, Task, TaskContext, TaskDefinition
from lora_bridge.tasks.rollout_settings import check_rollout_settings, miniature_rollout, rollout_workload


def _build(recipe: Recipe, context: TaskContext) -> Task:
    from lora_bridge.tasks.distill.task import DistillTask

    return DistillTask(recipe, context)


def _check(recipe: Recipe) -> None:
    teacher = recipe.distill.teacher
    backend = recipe.distill.teacher_backend
    rollout = recipe.rollout
    if not teacher:
        raise UserError(
            "task=distill needs distill.teacher: a model with the same tokenizer, an adapter on the same base, or the "
            "address of a server."
        )
    if "://" in teacher and not backend:
        raise UserError(f"distill.teacher={teacher} is a server. Set distill.teacher_backend to vllm or sglang.")
    if backend and "://" not in teacher:
        raise UserError(
            f"distill.teacher_backend={backend} needs an address in distill.teacher, such as http://localhost:8001. "
            "For a model or an adapter, set distill.teacher_backend=null."
        )
    if rollout.temperature != 1:
        raise UserError(
            f"rollout.temperature={rollout.temperature:g} would sample from another policy than the one that "
            "distillation compares with the teacher. Set it to 1."
        )
    if rollout.max_turns > 1:
        raise UserError(f"rollout.max_turns={rollout.max_turns}, and distillation samples one answer. Set it to 1.")
    check_rollout_settings(recipe)


def _workload(recipe: Recipe) -> Workload:
    distill = recipe.distill
    teacher = None if distill.teacher_backend else distill.teacher
    return replace(rollout_workload(recipe, distill.answers_per_prompt), other_model=teacher)


def _miniature(recipe: Recipe) -> Overrides:
    # No real teacher fits the miniature. A second copy of it will do, since a rehearsal's adapter starts at random.
    answers = min(recipe.distill.answers_per_prompt, 4)
    return {
        "distill": {"teacher": recipe.model.path, "teacher_backend": None, "answers_per_prompt": answers},
        "rollout": miniature_rollout(recipe),
    }


DISTILL = TaskDefinition(
    build=_build,
    row_type=lambda recipe: BARE_PROMPT_ROWS,
    workload=_workload,
    miniature=_miniature,
    sections=("distill", "rollout"),
    check=_check,
    best_metric="eval_kl",
    best_metric_keys=("distill.teacher", "distill.answers_per_prompt", "rollout.max_new_tokens"),
)
