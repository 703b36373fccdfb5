"""Loads data for preference training: for each row, a chosen and a rejected sample that start with the same prompt."""

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lora_bridge.data.columns import ColumnRoles, find_pair_columns
from lora_bridge.data.encoder import Encoded, Rendered
from lora_bridge.data.preferences import Sides, parse_preference
from lora_bridge.data.row_type import RowType
from lora_bridge.data.sample import Sample, num_shared_tokens
from lora_bridge.data.splits import TOO_LONG
from lora_bridge.data.store import Record
from lora_bridge.data.template import Template
from lora_bridge.recipe.schema import ColumnsSection, DataSection

_IDENTICAL = "with identical answers"
_EMPTY = "with an empty answer"
_PLAIN_TEXT = "have no prompt column and are read as plain text, with no chat template"
# A record has the chosen side's tokens and then the rejected one's. This number, before their mask, says where.
_CHOSEN_LENGTH = struct.Struct("<q")


class Pair(NamedTuple):
    chosen: Sample
    rejected: Sample


class _PairRows(RowType[Sides, Pair]):
    """Reads rows as preference pairs. A pair that can give no gradient is dropped, and counted."""

    cache_name = "pairs"
    always_reported = (TOO_LONG, _IDENTICAL)

    def find_columns(self, names: tuple[str, ...], columns: ColumnsSection) -> ColumnRoles:
        return find_pair_columns(names, columns)

    def parse(self, values: dict[str, Any], roles: ColumnRoles, section: DataSection) -> Sides:
        return parse_preference(values, roles, section)

    def render(self, template: Template, example: Sides) -> list[Rendered]:
        texts = [template.render_example(side) for side in example]
        if isinstance(example[0], str):
            texts[0] = texts[0]._replace(remarks=[*texts[0].remarks, _PLAIN_TEXT])
        return texts

    def to_record(self, example: Sides, texts: list[Encoded], max_length: int) -> Record | str:
        chosen, rejected = (text.token_ids[:max_length] for text in texts)
        # Nothing predicts the first token. In plain text, the prompt is all that the two sides share.
        start = max(1, num_shared_tokens(chosen, rejected)) if isinstance(example[0], str) else 1
        masks = [bytes(start) + text.mask[start:max_length] for text in texts]
        if chosen and chosen == rejected:
            return _IDENTICAL
        if not all(1 in mask for mask in masks):
            return _EMPTY
        extra = b"".join([_CHOSEN_LENGTH.pack(len(chosen)), *masks])
        return Record(chosen + rejected, extra, extra)

    def from_record(self, token_ids: NDArray[np.int64], extra: bytes) -> Pair:
        (end,) = _CHOSEN_LENGTH.unpack_from(extra)
        supervised = np.frombuffer(extra, np.bool_, offset=_CHOSEN_LENGTH.size).copy()
        return Pair(Sample(token_ids[:end], supervised[:end]), Sample(token_ids[end:], supervised[end:]))

    def as_samples(self, item: Pair) -> list[Sample]:
        return list(item)


PAIR_ROWS = _PairRows()
