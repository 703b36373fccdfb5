"""GRPO's entry in the registry of tasks, with its checks for settings that contradict each other. No torch."""

from contextlib import closing

from lora_bridge.data.prompts import PromptRows
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import Recipe
from lora_bridge.rewards.reward import checked_weights
from lora_bridge.rollouts.tools import Toolbox
from lora_bridge.tasks.grpo.stalls import stall_reason
from lora_bridge.tasks.protocol import Overrides, Task, TaskContext, TaskDefinition
from lora_bridge.tasks.rollout_settings import check_rollout_settings, miniature_rollout, rollout_workload
from lora_bridge.workers.user_code import names_member, names_module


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
    check_rollout_settings(recipe)
    if grpo.routing_replay and rollout.backend != "local":
        raise UserError("grpo.routing_replay needs rollout.backend=local. Change one of the two.")
    if rollout.max_staleness and grpo.importance_cap is None:
        raise UserError("rollout.max_staleness=1 needs the importance correction. Give grpo.importance_cap a number.")
    if grpo.overlong_tokens > rollout.most_tokens:
        raise UserError(
            f"grpo.overlong_tokens={grpo.overlong_tokens} is more than the {rollout.most_tokens} tokens that an answer "
            "may have. It counts back from that limit: lower it."
        )
    if grpo.reward is not None:
        checked_weights(grpo.reward, grpo.reward_timeout)
    elif not grpo.environment:
        raise UserError("grpo.reward is null, and there is no grpo.environment to give a reward. Set one of them.")
    _check_turns(recipe)


def _check_turns(recipe: Recipe) -> None:
    grpo = recipe.grpo
    max_turns = recipe.rollout.max_turns
    if grpo.tools is not None and not names_module(grpo.tools):
        raise UserError(f"grpo.tools={grpo.tools} must be a file.py or a module. Its public functions are the tools.")
    if grpo.environment is not None and not names_member(grpo.environment):
        raise UserError(f"grpo.environment={grpo.environment} must name a class, as file.py:Class or module:Class.")
    if grpo.tools and max_turns == 1:
        raise UserError(
            "grpo.tools needs a turn for the call and one for the answer. Set rollout.max_turns to 2 or more."
        )
    if max_turns > 1 and not (grpo.tools or grpo.environment):
        raise UserError(
            f"rollout.max_turns={max_turns}, but nothing would answer the model. Set grpo.tools or grpo.environment."
        )


def _row_type(recipe: Recipe) -> PromptRows:
    """Returns prompts that list the recipe's tools. It imports those, in a worker, to read their signatures."""
    if not recipe.grpo.tools:
        return PromptRows()
    with closing(Toolbox(recipe.grpo.tools, recipe.grpo.reward_timeout, concurrency=1)) as toolbox:
        return PromptRows(toolbox.schemas)


def _miniature(recipe: Recipe) -> Overrides:
    rollout = miniature_rollout(recipe)
    # A random model earns no real reward.
    return {
        "grpo": {
            "reward": "checksum",
            "group_size": min(recipe.grpo.group_size, 4),
            "mask_truncated": False,
            "overlong_tokens": min(recipe.grpo.overlong_tokens, rollout["max_new_tokens"]),
        },
        "rollout": rollout,
        "train": {"batch_size": max(min(recipe.train.batch_size, 4), recipe.grpo.num_mini_batches)},
    }


GRPO = TaskDefinition(
    build=_build,
    row_type=_row_type,
    workload=lambda recipe: rollout_workload(recipe, recipe.grpo.group_size, has_reference=bool(recipe.lora.init_from)),
    miniature=_miniature,
    sections=("grpo", "rollout"),
    check=_check,
    stall_reason=stall_reason,
    best_metric="eval_reward",
    higher_is_better=True,
    best_metric_keys=("grpo.reward", "grpo.environment", "rollout.max_new_tokens", "rollout.max_turns"),
)
