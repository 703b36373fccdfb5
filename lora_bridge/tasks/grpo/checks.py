"""Settings that contradict each other or do nothing, and what to say when sampler and trainer disagree. No torch."""

import os
import sys

from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import Recipe
from lora_bridge.rewards.reward import checked_weights


def check_grpo_settings(recipe: Recipe) -> None:
    """Under another task they only get a warning, so that a GRPO recipe can serve for SFT."""
    if recipe.task == "grpo":
        _refuse_contradictions(recipe)
        checked_weights(recipe.grpo.reward, recipe.grpo.reward_timeout)
        return
    sections = {"grpo": recipe.grpo, "rollout": recipe.rollout}
    keys = [f"{name}.{key}" for name, section in sections.items() for key in section.model_dump(exclude_defaults=True)]
    if keys and os.environ.get("RANK", "0") == "0":
        print(f"warning: task={recipe.task} ignores {', '.join(keys)}. They are for task=grpo.", file=sys.stderr)


def _refuse_contradictions(recipe: Recipe) -> None:
    grpo, rollout = recipe.grpo, recipe.rollout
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


def gap_warning(recipe: Recipe, step: int, gap: float) -> str | None:
    if gap <= recipe.grpo.max_logprob_gap:
        return None
    if recipe.rollout.backend == "local":
        advice = "On a mixture of experts, try grpo.routing_replay=true; otherwise model.dtype=float32."
    else:
        advice = f"Check that the server runs {recipe.model.path} and applies all of the adapter"
        is_raw = recipe.rollout.backend == "vllm" and recipe.rollout.temperature != 1
        advice += ", and that it has --logprobs-mode processed_logprobs." if is_raw else "."
    return (
        f"warning: At step {step} logprob_gap is {gap:.3g}, above grpo.max_logprob_gap={recipe.grpo.max_logprob_gap}: "
        f"the sampler seems to run another policy than the trainer. {advice}"
    )
