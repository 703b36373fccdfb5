"""Defines `Answer`, and separates a model's reply from its reasoning."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^|\uff5c<>\s]{1,64}[|\uff5c]>")  # DeepSeek's have full-width bars.
_HARMONY_TURN = "<|start|>assistant"
_HARMONY_FINAL = re.compile(r"<\|channel\|>\s*final\b[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>")
_HARMONY_END = re.compile(r"<\|(?:end|return|call|start|channel)\|>")


class BatchEntry(TypedDict):
    """One answer as TRL's reward functions take it. The prompt and the completion are both text, or both messages."""

    prompt: str | list[dict[str, Any]]
    completion: str | list[dict[str, Any]]
    token_ids: list[int]
    columns: dict[str, Any]  # under the names that the file gives them
    step: int  # the number of steps that are done
    num_steps: int


@dataclass(frozen=True)
class Answer:
    """Holds one sampled completion to grade, with its prompt, its row's label and its row's other `fields`.

    `prompt` and `completion` are decoded with their special tokens, except for the completion's final stop token.
    In an episode of several turns, `completion` is all that follows the prompt, and the model's last turn starts at
    the character `last_turn`.
    """

    prompt: str
    completion: str
    label: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    last_turn: int = field(default=0, kw_only=True)
    batch_entry: BatchEntry | None = field(default=None, kw_only=True, repr=False)

    @property
    def response(self) -> str:
        """Returns what the model says to the user, without its reasoning, or "" if it never finished reasoning."""
        prompt = self.prompt + self.completion[: self.last_turn]
        completion = self.completion[self.last_turn :]
        _, turn, prefill = prompt.rpartition(_HARMONY_TURN)
        if turn and (not prefill or prefill.startswith("<|channel|>")):
            text = _final_channel(prefill, completion)
        elif "<|channel|>" in completion:
            text = _final_channel("", completion)
        else:
            text = _after_thinking(prompt, completion)
        return _SPECIAL_TOKEN.sub(" ", text).strip()


def _final_channel(prefill: str, completion: str) -> str:
    """Returns the last message on the `final` channel of gpt-oss's Harmony format, or "" if there is none.

    `prefill` is the start of the assistant's turn that the prompt already held. It is not part of the result.
    """
    turn = prefill + completion
    headers = list(_HARMONY_FINAL.finditer(turn))
    if not headers:
        return ""
    return _HARMONY_END.split(turn[max(headers[-1].end(), len(prefill)) :], maxsplit=1)[0]


def _after_thinking(prompt: str, completion: str) -> str:
    """Returns the text after the last `</think>`, or "" if a `<think>` block is still open."""
    _, closed, rest = completion.rpartition("</think>")
    is_still_thinking = "<think>" in rest or (not closed and _opens_thinking(prompt))
    return "" if is_still_thinking else rest


def _opens_thinking(prompt: str) -> bool:
    """Tells whether the prompt ends inside a `<think>` block, as some templates' generation prompts do."""
    # Only the assistant's own turn counts: an instruction may well mention the tag.
    *earlier, last_turn = _SPECIAL_TOKEN.split(prompt)
    if earlier:
        return "<think>" in last_turn.rpartition("</think>")[2]
    return prompt.rstrip().endswith("<think>")
