"""GRPO's entry in the registry of tasks, with its checks for settings that contradict each other. No torch."""

from lora_bridge.data.prompts import PROMPT_ROWS
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import Recipe
from lora_bridge.rewards.reward import checked_weights
from lora_bridge.tasks.grpo.stalls import stall_reason
from lora_bridge.tasks.protocol import Overrides, Task, TaskContext, TaskDefinition


def _build(recipe: Recipe, context: TaskContext) -> Task:
    from lora_bridge.tasks.grpo.task import GrpoTask

    return GrpoTask(recipe, context)


def _check(recipe: Recipe) -> None:
    grpo = recipe.grpo
    rollout = recipe.rollout
    num_parts = grpo.num_mini_batches
    if grpo.updates_per_rollout % num_parts:
        raise UserError(
            f"grpo.updates_per_rollout={grpo.updates_per_rollout} must be a multiple of grpo.mini_batches={num_parts}, "
            "so that every completion is used equally often."
        )
    if num_parts > recipe.train.batch_size:
        raise UserError(
            f"The {recipe.train.batch_size} prompts of a step cannot make {num_parts} mini-batches. "
            "Set grpo.mini_batches lower, or raise train.batch_size."
        )
    if rollout.backend != "local" and rollout.url is None:
        raise UserError(f"rollout.backend={rollout.backend} needs rollout.url, such as http://localhost:8000.")
    if rollout.backend == "local" and rollout.url is not None:
        raise UserError(
            "rollout.url is set, but rollout.backend=local uses no server. "
            "Set rollout.backend to vllm or sglang, or set rollout.url=null."
        )
    if grpo.routing_replay and rollout.backend != "local":
        raise UserError("grpo.routing_replay needs rollout.backend=local. Change one of the two.")
    checked_weights(grpo.reward, grpo.reward_timeout)


def _miniature(recipe: Recipe) -> Overrides:
    # A random model earns no real reward, and no server knows the miniature.
    return {
        "grpo": {"reward": "checksum", "group_size": min(recipe.grpo.group_size, 4), "mask_truncated": False},
        "rollout": {"backend": "local", "url": None, "max_new_tokens": min(recipe.rollout.max_new_tokens, 12)},
        "train": {"batch_size": max(min(recipe.train.batch_size, 4), recipe.grpo.num_mini_batches)},
    }


GRPO = TaskDefinition(
    build=_build,
    row_type=PROMPT_ROWS,
    miniature=_miniature,
    sections=("grpo", "rollout"),
    check=_check,
    stall_reason=stall_reason,
    best_metric="eval_reward",
    higher_is_better=True,
    best_metric_keys=("grpo.reward", "rollout.max_new_tokens"),
)
