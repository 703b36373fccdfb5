"""Data for reinforcement learning: prompts to sample from, with what a reward needs."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lora_bridge.data.encoder import Rendered
from lora_bridge.data.examples import Question, read_questions
from lora_bridge.data.sources import Source
from lora_bridge.data.splits import TOO_LONG, Split, Task, load_splits
from lora_bridge.data.store import Record
from lora_bridge.data.template import Template
from lora_bridge.recipe.schema import DataSection


@dataclass(frozen=True, eq=False)
class Prompt:
    """`token_ids` end with the generation prompt. `fields` has the row's other columns, and the user's last message
    as "prompt"."""

    token_ids: NDArray[np.integer]
    label: str | None
    fields: dict[str, Any]


@dataclass(frozen=True)
class PromptData:
    train: Split[Prompt]
    eval: Split[Prompt] | None


class _PromptTask(Task[Question, Prompt]):
    always_reported = (TOO_LONG,)

    def read(self, source: Source, section: DataSection) -> Iterator[tuple[str, Question]]:
        return read_questions(source, section)

    def render(self, template: Template, example: Question) -> Rendered:
        return template.render_prompt(example.conversation)

    def record(self, example: Question, token_ids: list[int], mask: bytearray, max_length: int) -> Record:
        extra = json.dumps([example.label, example.fields], default=str).encode()
        # A cut keeps the end, which has the generation prompt.
        return Record(token_ids[-max_length:], extra, json.dumps(example.label).encode())

    def item(self, token_ids: NDArray[np.int64], extra: bytes) -> Prompt:
        return Prompt(token_ids, *json.loads(extra))


def load_prompt_data(section: DataSection, tokenizer: Any) -> PromptData:
    """Tokenise the prompts, or reuse the cache."""
    return PromptData(*load_splits(_PromptTask(), section, tokenizer))
