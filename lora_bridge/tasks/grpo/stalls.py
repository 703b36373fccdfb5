"""Tells from the metrics of some GRPO steps that they taught nothing, and names the likely cause. No torch."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from lora_bridge.recipe.schema import Recipe

_MOSTLY = 0.9


def stall_reason(recipe: Recipe, steps: Sequence[Mapping[str, float]]) -> str | None:
    """Returns why `steps` taught nothing useful, or None unless each of them stalled.

    A step stalls if each group's answers all got the same reward, or if every answer was cut off.
    """
    if not all(step.get("flat_groups") == 1 or step.get("truncated") == 1 for step in steps):
        return None
    truncated = fmean(step["truncated"] for step in steps)
    limit = f"rollout.max_new_tokens={recipe.rollout.max_new_tokens}"
    cut_off = f"{'every answer was' if truncated == 1 else f'{truncated:.0%} of the answers were'} cut off at {limit}"
    more_room = "Raise that, or ask for shorter answers. If they ramble, check the chat template and its stop token."
    if all(step["flat_groups"] == 1 for step in steps):
        flat = "nothing was learnt: every group was flat, with the same reward for all of its answers"
        if truncated >= _MOSTLY:
            return f"{flat}, and {cut_off}. {more_room}"
        return f"{flat}. {_cause_of_flat_groups(fmean(step['reward'] for step in steps))}"
    if recipe.grpo.mask_truncated:
        return f"nothing was learnt: {cut_off}, and grpo.mask_truncated leaves those out. {more_room}"
    return f"{cut_off}, so the reward only ranked unfinished answers. {more_room}"


def _cause_of_flat_groups(reward: float) -> str:
    if reward <= 0:
        cause = (
            "the reward may not recognise the answers' format, or the labels may be wrong, or the prompts too hard. "
            "Read samples.jsonl, and consider SFT first."
        )
    elif reward >= 1:
        cause = "the model may already solve these prompts. Use harder ones, or a stricter reward."
    else:
        cause = (
            "the reward does not tell the answers apart. Read samples.jsonl, and if they are alike, raise "
            "rollout.temperature or grpo.group_size."
        )
    return f"The mean reward is {reward:.3g}: {cause}"
