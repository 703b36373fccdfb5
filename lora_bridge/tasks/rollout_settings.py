"""What the tasks that sample have in common before torch is imported: the checks, size and rehearsal of a rollout."""

from typing import Any

from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import Recipe
from lora_bridge.recipe.workload import Workload


def check_rollout_settings(recipe: Recipe) -> None:
    """Refuses keys under `rollout` that contradict each other."""
    rollout = recipe.rollout
    if rollout.backend != "local" and rollout.url is None:
        raise UserError(f"rollout.backend={rollout.backend} needs rollout.url, such as http://localhost:8000.")
    if rollout.backend == "local" and rollout.url is not None:
        raise UserError(
            "rollout.url is set, but rollout.backend=local uses no server. "
            "Set rollout.backend to vllm or sglang, or set rollout.url=null."
        )
    if rollout.backend == "local" and rollout.max_staleness:
        raise UserError(
            "rollout.max_staleness=1 samples on a server while the trainer learns, and rollout.backend=local has none. "
            "Set rollout.backend to vllm or sglang, or rollout.max_staleness=0."
        )
    if rollout.max_turns == 1 and rollout.max_episode_tokens is not None:
        raise UserError("rollout.max_episode_tokens is for several turns. For one, set rollout.max_new_tokens.")


def rollout_workload(recipe: Recipe, group_size: int, *, has_reference: bool = False) -> Workload:
    """Returns the largest step of a task that trains on `group_size` sampled answers to each prompt."""
    return Workload(
        prompt_tokens=recipe.data.max_length,
        answer_tokens=recipe.rollout.most_tokens,
        group_size=group_size,
        rollout_backend=recipe.rollout.backend,
        num_frozen_adapters=has_reference + recipe.rollout.max_staleness,
    )


def miniature_rollout(recipe: Recipe) -> dict[str, Any]:
    """Returns the `rollout` keys of a rehearsal: short answers, sampled locally, as no server knows the miniature."""
    return {
        "backend": "local",
        "url": None,
        "max_staleness": 0,
        "max_new_tokens": min(recipe.rollout.max_new_tokens, 12),
        "max_turns": min(recipe.rollout.max_turns, 3),
        "max_episode_tokens": None,
    }
