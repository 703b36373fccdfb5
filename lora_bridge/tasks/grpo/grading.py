"""Decoding completions for a reward, and telling the user what was sampled and what could not be graded."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from lora_bridge.console import log
from lora_bridge.data.prompts import Prompt
from lora_bridge.distributed import gather_objects, on_first_rank
from lora_bridge.errors import UserError
from lora_bridge.rewards import Answer, Reward, Score
from lora_bridge.run_dir.folder import SAMPLES_FILE
from lora_bridge.sampling.protocol import Completion

_SHOWN_CHARACTERS = 200


@dataclass(frozen=True)
class Graded:
    completion: Completion
    answer: Answer
    score: Score

    @property
    def reward(self) -> float | None:
        return None if self.score.error else self.score.total


def grade(
    reward: Reward, tokenizer: Any, prompts: Sequence[Prompt], groups: Sequence[Sequence[Completion]]
) -> list[list[Graded]]:
    """The ranks share the answers out, so they agree on the scores even if the reward is random."""

    def text(token_ids: Any) -> str:
        return tokenizer.decode(token_ids.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    answers = []
    for prompt, group in zip(prompts, groups, strict=True):
        question = text(prompt.token_ids)
        bodies = (c.token_ids if c.truncated else c.token_ids[:-1] for c in group)
        answers += [Answer(question, text(body), prompt.label, prompt.fields) for body in bodies]
    rank, num_ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    shares = gather_objects(reward.score(answers[rank::num_ranks]))
    scored = ((answer, shares[index % num_ranks][index // num_ranks]) for index, answer in enumerate(answers))
    return [[Graded(completion, *next(scored)) for completion in group] for group in groups]


def report_failures(graded: Sequence[Graded], when: str) -> None:
    """A warning, or an error if the reward works for no answer."""
    failed = [item for item in graded if item.score.error]
    if not failed:
        return
    answer = failed[0].answer
    texts = {"prompt": answer.prompt, "completion": answer.completion, "label": str(answer.label)}
    first = f"The first: {failed[0].score.error}"
    first += "".join(f"\n  {name}: {text[-_SHOWN_CHARACTERS:]!r}" for name, text in texts.items())
    if len(failed) == len(graded):
        raise UserError(f"The reward failed for every answer {when}. Mend grpo.reward or the labels. {first}")
    log(f"warning: The reward failed for {len(failed)} of {len(graded)} answers {when}, which are left out. {first}")


def write_samples(folder: Path, step: int, groups: Sequence[Sequence[Graded]]) -> None:
    """Appends the step's first group, and every answer that could not be graded."""

    def write() -> None:
        try:
            _append_samples(folder, step, groups)
        except OSError as error:
            fix = "Make room, and run the same command again."
            raise UserError(f"Cannot write {folder / SAMPLES_FILE}: {error}. {fix}") from None

    on_first_rank(write)


def _append_samples(folder: Path, step: int, groups: Sequence[Sequence[Graded]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # A reward's message may hold a lone surrogate, for which this handler writes a JSON escape.
    with (folder / SAMPLES_FILE).open("a", encoding="utf-8", errors="backslashreplace") as file:
        for item in (*groups[0], *(item for group in groups[1:] for item in group if item.score.error)):
            line = {
                "step": step,
                "prompt": item.answer.prompt,
                "completion": item.answer.completion,
                "label": item.answer.label,
                "reward": item.reward,
                "truncated": item.completion.truncated,
                "error": item.score.error,
            }
            file.write(json.dumps(line, ensure_ascii=False) + "\n")
