"""Grades completions with a reward, and tells the user what was sampled and what could not be graded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lora_bridge.console import log
from lora_bridge.data.prompts import Prompt
from lora_bridge.distributed import World
from lora_bridge.errors import UserError
from lora_bridge.rewards import Answer, Reward, Score
from lora_bridge.sampling.protocol import Completion

_SHOWN_CHARACTERS = 200


@dataclass(frozen=True)
class Graded:
    """A completion, the text that the reward saw, and its score. `reward` is None if grading failed."""

    completion: Completion
    answer: Answer
    score: Score

    @property
    def reward(self) -> float | None:
        return None if self.score.error else self.score.total


def grade(
    reward: Reward,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Prompt],
    groups: Sequence[Sequence[Completion]],
    world: World,
) -> list[list[Graded]]:
    """Decodes and scores each completion. Only one rank scores each, so all agree even if the reward is random."""

    def text(token_ids: NDArray[np.integer]) -> str:
        return tokenizer.decode(token_ids.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    answers = []
    for prompt, group in zip(prompts, groups, strict=True):
        question = text(prompt.token_ids)
        answers += [Answer(question, text(c.answer_ids), prompt.label, prompt.fields) for c in group]
    scored = zip(answers, world.map(reward.score, answers), strict=True)
    return [[Graded(completion, *next(scored)) for completion in group] for group in groups]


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
        raise UserError(f"The reward failed for every answer {when}. Fix grpo.reward or the labels. {first}")
    log(f"warning: The reward failed for {len(failed)} of {len(graded)} answers {when}, which are left out. {first}")


def sample_records(step: int, groups: Sequence[Sequence[Graded]]) -> list[dict[str, Any]]:
    """Returns the lines for samples.jsonl: the step's first group, and every answer that could not be graded."""
    failed = [item for group in groups[1:] for item in group if item.score.error]
    return [
        {
            "step": step,
            "prompt": item.answer.prompt,
            "completion": item.answer.completion,
            "label": item.answer.label,
            "reward": item.reward,
            "truncated": item.completion.truncated,
            "error": item.score.error,
        }
        for item in (*groups[0], *failed)
    ]
