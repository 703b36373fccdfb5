"""Loads data for reinforcement learning: prompts to sample from, each with what a reward needs to grade an answer."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lora_bridge.data.columns import ColumnRoles, find_prompt_columns
from lora_bridge.data.encoder import Encoded, Rendered
from lora_bridge.data.examples import Question, parse_question
from lora_bridge.data.files import without_nulls
from lora_bridge.data.messages import Message
from lora_bridge.data.mixture import Data, load_data
from lora_bridge.data.row_type import RowType
from lora_bridge.data.sample import Sample
from lora_bridge.data.splits import TOO_LONG
from lora_bridge.data.store import Record
from lora_bridge.data.template import Template
from lora_bridge.recipe.schema import ColumnsSection, DataSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TO_JSON = json.JSONEncoder(default=str).encode
_TO_SORTED_JSON = json.JSONEncoder(default=str, sort_keys=True).encode


@dataclass(frozen=True, eq=False)
class Prompt:
    """Holds one tokenised prompt, and what a reward may read from its row.

    `token_ids` end with the template's generation prompt. `fields` has the row's columns under their plain names, and
    the user's last message under "prompt". `messages` and `variables` are what the template was given.
    """

    token_ids: NDArray[np.integer]
    label: str | None
    fields: dict[str, Any]
    messages: list[Message]
    variables: dict[str, Any]
    own_names: dict[str, str]
    is_text: bool  # The row gave its prompt as text, and not as messages.

    @property
    def columns(self) -> dict[str, Any]:
        """The `fields` under the names that the file gives them."""
        return {self.own_names.get(name, name): value for name, value in self.fields.items()}


class PromptRows(RowType[Question, Prompt]):
    """Reads rows as prompts with an optional label. Each prompt lists the `tools`, unless its row has its own list."""

    always_reported = (TOO_LONG,)
    unused_columns = "columns that only a reward can read"
    is_supervised = False

    def __init__(self, tools: list[dict[str, Any]] | None = None) -> None:
        self._tools = tools
        self.cache_name = f"prompts with messages {_TO_JSON(tools)}"

    def find_columns(self, names: tuple[str, ...], columns: ColumnsSection) -> ColumnRoles:
        return find_prompt_columns(names, columns)

    def parse(self, values: dict[str, Any], roles: ColumnRoles, section: DataSection) -> Question:
        question = parse_question(values, roles, section)
        question.conversation.tools = question.conversation.tools or self._tools
        return question

    def render(self, template: Template, example: Question) -> list[Rendered]:
        rendered = template.render_prompt(example.conversation)
        if example.drops_answer:
            remarks = [*rendered.remarks, "end with an answer that is not all used as the label"]
            return [rendered._replace(remarks=remarks)]
        return [rendered]

    def to_record(self, example: Question, texts: list[Encoded], max_length: int) -> Record:
        conversation = example.conversation
        context = [conversation.messages, conversation.variables, example.own_names, example.is_text]
        extra = _TO_JSON([example.label, example.prompt_column | example.fields, *context]).encode()
        # The fingerprint must not depend on the columns' order, or on the nulls that a file format adds.
        fields = _TO_SORTED_JSON(without_nulls(example.fields)).encode()
        # A cut keeps the end, which has the generation prompt.
        return Record(texts[0].token_ids[-max_length:], extra, json.dumps(example.label).encode(), fields)

    def from_record(self, token_ids: NDArray[np.int64], extra: bytes) -> Prompt:
        return Prompt(token_ids, *json.loads(extra))

    def as_samples(self, item: Prompt) -> list[Sample]:
        return [Sample(item.token_ids, np.zeros(len(item.token_ids), np.bool_))]


PROMPT_ROWS = PromptRows()


def load_prompt_data(
    section: DataSection, tokenizer: "PreTrainedTokenizerBase", tools: list[dict[str, Any]] | None = None
) -> Data[Prompt]:
    """Returns the training and held-out prompts, tokenising them unless they are in the cache."""
    return load_data(PromptRows(tools), section, tokenizer)
