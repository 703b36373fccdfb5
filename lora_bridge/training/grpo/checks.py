"""Settings that contradict each other, and what to say when sampler and trainer disagree."""

from lora_bridge.engines.huggingface.loading import load_skeleton
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.routing import find_routers
from lora_bridge.recipe.schema import Recipe


def check_grpo(recipe: Recipe, source: ModelSource) -> None:
    grpo, rollout = recipe.grpo, recipe.rollout
    num_parts = grpo.mini_batches or grpo.updates_per_rollout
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
    if grpo.routing_replay:
        if rollout.backend != "local":
            raise UserError("grpo.routing_replay needs rollout.backend=local. Change one of the two.")
        find_routers(load_skeleton(source))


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
