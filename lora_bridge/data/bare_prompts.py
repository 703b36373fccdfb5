"""Loads prompts for a task that has no reward, such as distillation, and so no use for a label or other columns."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lora_bridge.data.columns import ColumnRoles, find_prompt_columns
from lora_bridge.data.encoder import Encoded, Rendered
from lora_bridge.data.examples import build_conversation
from lora_bridge.data.messages import Conversation
from lora_bridge.data.row_type import RowType
from lora_bridge.data.rows import RowError
from lora_bridge.data.sample import Sample
from lora_bridge.data.splits import TOO_LONG
from lora_bridge.data.store import Record
from lora_bridge.data.template import Template
from lora_bridge.recipe.schema import ColumnsSection, DataSection

# A prompt's tokens, which end with the template's generation prompt.
PromptIds = NDArray[np.int64]


class _BarePromptRows(RowType[Conversation, PromptIds]):
    cache_name = "bare prompts"
    always_reported = (TOO_LONG,)
    is_supervised = False

    def find_columns(self, names: tuple[str, ...], columns: ColumnsSection) -> ColumnRoles:
        return replace(find_prompt_columns(names, columns), label=None)

    def parse(self, values: dict[str, Any], roles: ColumnRoles, section: DataSection) -> Conversation:
        conversation = build_conversation(values, roles, section, has_reward=False)
        if conversation.messages[-1]["role"] == "assistant":
            conversation.messages.pop()
            conversation.trained.pop()
            conversation.guesses.append("end with an answer, which is left out")
        if not any(message["role"] == "user" for message in conversation.messages):
            raise RowError(f"field {roles.messages or roles.prompt!r} has no user message. Add one.")
        return conversation

    def render(self, template: Template, example: Conversation) -> list[Rendered]:
        return [template.render_prompt(example)]

    def to_record(self, example: Conversation, texts: list[Encoded], max_length: int) -> Record:
        # A cut keeps the end, which has the generation prompt. The byte is there since an empty file cannot be mapped.
        return Record(texts[0].token_ids[-max_length:], b"\0", b"")

    def from_record(self, token_ids: NDArray[np.int64], extra: bytes) -> PromptIds:
        return token_ids

    def as_samples(self, item: PromptIds) -> list[Sample]:
        return [Sample(item, np.zeros(len(item), np.bool_))]


BARE_PROMPT_ROWS = _BarePromptRows()
