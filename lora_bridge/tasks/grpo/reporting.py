"""Tells the user about graded episodes: their metrics, the lines of samples.jsonl, and what could not be graded."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from lora_bridge.console import log
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import Recipe
from lora_bridge.tasks.grpo.grading import Graded

_SHOWN_CHARACTERS = 200
# A reward may log a number that it read from an answer, and a float cannot hold every integer, or every sum.
_LARGEST_AVERAGED = 1e300


def answer_metrics(graded: Sequence[Graded], recipe: Recipe) -> dict[str, float]:
    """Returns means over the episodes, of which at least one must have been graded."""
    scores = [item.score for item in graded if not item.score.error]
    transcripts = [item.transcript for item in graded]
    lengths = [len(transcript.logprobs) for transcript in transcripts]
    has_parts = len(recipe.grpo.reward_names) + bool(recipe.grpo.environment) > 1
    metrics = {
        "reward": fmean(score.total for score in scores),
        **(_means(score.parts for score in scores) if has_parts else {}),
        **_means(score.info for score in scores),
        "reward_errors": len(graded) - len(scores),
        "completion_length": fmean(lengths),
        "max_completion_length": max(lengths),
        "truncated": fmean(transcript.truncated for transcript in transcripts),
    }
    if recipe.grpo.tools or recipe.grpo.environment:
        metrics["turns"] = fmean(transcript.num_turns for transcript in transcripts)
        metrics["out_of_turns"] = fmean(transcript.out_of_turns for transcript in transcripts)
    if recipe.grpo.tools:
        metrics["tool_calls"] = fmean(transcript.num_tool_calls for transcript in transcripts)
        metrics["tool_failures"] = fmean(transcript.num_tool_failures for transcript in transcripts)
    return metrics


def report_failures(graded: Sequence[Graded], when: str) -> None:
    """Warns of the answers that the reward failed on, or raises UserError if it failed on all."""
    failed = [item for item in graded if item.score.error]
    if not failed:
        return
    answer = failed[0].answer
    texts = {"prompt": answer.prompt, "completion": answer.completion, "label": str(answer.label)}
    first = f"The first: {failed[0].score.error}"
    first += "".join(f"\n  {name}: {text[-_SHOWN_CHARACTERS:]!r}" for name, text in texts.items())
    if len(failed) == len(graded):
        raise UserError(f"The reward failed for every answer {when}. Fix its code or the labels. {first}")
    log(f"warning: The reward failed for {len(failed)} of {len(graded)} answers {when}, which are left out. {first}")


def sample_records(step: int, policy_version: int, groups: Sequence[Sequence[Graded]]) -> list[dict[str, Any]]:
    """Returns the lines for samples.jsonl: the step's first group, and every answer that could not be graded."""
    failed = [item for group in groups[1:] for item in group if item.score.error]
    return [
        {
            "step": step,
            "policy_version": policy_version,
            "prompt": item.answer.prompt,
            "completion": item.answer.completion,
            "label": item.answer.label,
            "reward": item.reward,
            "truncated": item.transcript.truncated,
            "error": item.score.error,
            **({"messages": item.transcript.messages} if len(item.transcript.messages) > 1 else {}),
            **({"info": item.score.info} if item.score.info else {}),
        }
        for item in (*groups[0], *failed)
    ]


def gap_warning(recipe: Recipe, step: int, gap: float) -> str | None:
    """Returns a warning if the sampler's log-probabilities are too far from the trainer's."""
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


def _means(records: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Returns `reward/KEY` for each key that has numbers, as their mean over the records that have one."""
    values = defaultdict(list)
    for record in records:
        for key, value in record.items():
            if isinstance(value, int | float) and abs(value) < _LARGEST_AVERAGED:
                values[key].append(value)
    return {f"reward/{key}": fmean(numbers) for key, numbers in values.items()}
