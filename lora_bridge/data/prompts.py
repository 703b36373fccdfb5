"""Loads data for reinforcement learning: prompts to sample from, each with what a reward needs to grade an answer."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lora_bridge.data.columns import ColumnRoles, find_prompt_columns
from lora_bridge.data.encoder import Rendered
from lora_bridge.data.examples import Question, parse_question
from lora_bridge.data.files import without_nulls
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

    `token_ids` end with the template's generation prompt. `fields` has the row's other columns, and the user's last
    message under "prompt".
    """

    token_ids: NDArray[np.integer]
    label: str | None
    fields: dict[str, Any]


class _PromptRows(RowType[Question, Prompt]):
    """Reads rows as prompts with an optional label."""

    cache_name = "prompts"
    always_reported = (TOO_LONG,)
    unused_columns = "columns that only a reward can read"
    is_supervised = False

    def find_columns(self, names: tuple[str, ...], columns: ColumnsSection) -> ColumnRoles:
        return find_prompt_columns(names, columns)

    def parse(self, values: dict[str, Any], roles: ColumnRoles, section: DataSection) -> Question:
        return parse_question(values, roles, section)

    def render(self, template: Template, example: Question) -> Rendered:
        rendered = template.render_prompt(example.conversation)
        if example.drops_answer:
            return rendered._replace(
                remarks=[*rendered.remarks, "end with an answer that is not all used as the label"]
            )
        return rendered

    def to_record(self, example: Question, token_ids: list[int], mask: bytearray, max_length: int) -> Record:
        extra = _TO_JSON([example.label, example.fields]).encode()
        # The fingerprint must not depend on the columns' order, or on the nulls that a file format adds.
        fields = _TO_SORTED_JSON(without_nulls(example.fields)).encode()
        # A cut keeps the end, which has the generation prompt.
        return Record(token_ids[-max_length:], extra, json.dumps(example.label).encode(), fields)

    def from_record(self, token_ids: NDArray[np.int64], extra: bytes) -> Prompt:
        return Prompt(token_ids, *json.loads(extra))

    def as_samples(self, item: Prompt) -> list[Sample]:
        return [Sample(item.token_ids, np.zeros(len(item.token_ids), np.bool_))]


PROMPT_ROWS = _PromptRows()


def load_prompt_data(section: DataSection, tokenizer: "PreTrainedTokenizerBase") -> Data[Prompt]:
    """Returns the training and held-out prompts, tokenising them unless they are in the cache."""
    return load_data(PROMPT_ROWS, section, tokenizer)
