"""Loads data for supervised fine-tuning: token ids, and a mask of those that the loss covers."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lora_bridge.data.columns import ColumnRoles, find_sft_columns
from lora_bridge.data.encoder import Encoded, Rendered
from lora_bridge.data.examples import parse_sft_example
from lora_bridge.data.messages import Conversation
from lora_bridge.data.mixture import Data, load_data
from lora_bridge.data.row_type import RowType
from lora_bridge.data.sample import Sample
from lora_bridge.data.splits import NOTHING_TO_SUPERVISE, TOO_LONG
from lora_bridge.data.store import Record
from lora_bridge.data.template import Template
from lora_bridge.recipe.schema import ColumnsSection, DataSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class _SftRows(RowType[Conversation | str, Sample]):
    """Reads rows as conversations whose assistant turns are supervised, or as plain text that is all supervised."""

    cache_name = "sft"
    always_reported = (TOO_LONG, NOTHING_TO_SUPERVISE)

    def find_columns(self, names: tuple[str, ...], columns: ColumnsSection) -> ColumnRoles:
        return find_sft_columns(names, columns)

    def parse(self, values: dict[str, Any], roles: ColumnRoles, section: DataSection) -> Conversation | str:
        return parse_sft_example(values, roles, section)

    def render(self, template: Template, example: Conversation | str) -> list[Rendered]:
        return [template.render_example(example)]

    def to_record(self, example: Conversation | str, texts: list[Encoded], max_length: int) -> Record | str:
        ((token_ids, mask),) = texts
        supervised = b"\0" + mask[1:max_length]  # Nothing predicts the first token.
        return Record(token_ids[:max_length], supervised, supervised) if 1 in supervised else NOTHING_TO_SUPERVISE

    def from_record(self, token_ids: NDArray[np.int64], extra: bytes) -> Sample:
        return Sample(token_ids, np.frombuffer(extra, np.bool_).copy())

    def as_samples(self, item: Sample) -> list[Sample]:
        return [item]


SFT_ROWS = _SftRows()


def load_sft_data(
    section: DataSection, tokenizer: "PreTrainedTokenizerBase", *, stop_token_ids: Collection[int] = ()
) -> Data[Sample]:
    """Returns the training and held-out samples, tokenising them unless they are in the cache.

    `stop_token_ids` are tokens that end an assistant's turn, besides the tokenizer's EOS.
    """
    return load_data(SFT_ROWS, section, tokenizer, stop_token_ids)
