"""Data for supervised fine-tuning: token ids, and which of them to predict."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lora_bridge.data.encoder import Rendered
from lora_bridge.data.examples import read_sft_examples
from lora_bridge.data.messages import Conversation
from lora_bridge.data.sample import Sample
from lora_bridge.data.sources import Source
from lora_bridge.data.splits import NOTHING_TO_SUPERVISE, TOO_LONG, Split, Task, load_splits
from lora_bridge.data.store import Record
from lora_bridge.data.template import Template
from lora_bridge.recipe.schema import DataSection


@dataclass(frozen=True)
class SftData:
    train: Split[Sample]
    eval: Split[Sample] | None


class _SftTask(Task[Conversation | str, Sample]):
    always_reported = (TOO_LONG, NOTHING_TO_SUPERVISE)

    def read(self, source: Source, section: DataSection) -> Iterator[tuple[str, Conversation | str]]:
        return read_sft_examples(source, section)

    def render(self, template: Template, example: Conversation | str) -> Rendered:
        return template.render_example(example)

    def record(
        self, example: Conversation | str, token_ids: list[int], mask: bytearray, max_length: int
    ) -> Record | None:
        supervised = b"\0" + mask[1:max_length]  # Nothing predicts the first token.
        return Record(token_ids[:max_length], supervised, supervised) if 1 in supervised else None

    def item(self, token_ids: NDArray[np.int64], extra: bytes) -> Sample:
        return Sample(token_ids, np.frombuffer(extra, np.bool_).copy())


def load_sft_data(section: DataSection, tokenizer: Any, *, stop_token_ids: Collection[int] = ()) -> SftData:
    """Tokenise the data, or reuse the cache. `stop_token_ids` end an assistant's turn, as the tokenizer's EOS does."""
    return SftData(*load_splits(_SftTask(), section, tokenizer, stop_token_ids))
