"""Turns tokenised rows back into text, and sums up their lengths, so that a user can check them before training."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lora_bridge.data.mixture import Mixture
from lora_bridge.data.row_type import Item, RowType
from lora_bridge.data.sample import Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MAX_BINS = 10
_BAR_WIDTH = 40
# Of more rows than this, evenly spread ones are read to estimate the supervised tokens.
_MAX_ROWS_COUNTED = 20_000


class Piece(NamedTuple):
    text: str
    is_supervised: bool


def pieces_of(sample: Sample, tokenizer: "PreTrainedTokenizerBase") -> list[Piece]:
    """Decodes the very tokens that are trained on, and cuts the text wherever the loss mask changes."""

    def decode(end: int) -> str:
        return tokenizer.decode(sample.token_ids[:end].tolist(), clean_up_tokenization_spaces=False)

    text = decode(len(sample))
    starts = [0, *(np.flatnonzero(np.diff(sample.supervised)) + 1).tolist()]
    # A span that is decoded alone could lose its leading space, or begin inside a character.
    offsets = [len(commonprefix([decode(start), text])) for start in starts]  # noqa: RUF071 (these are no paths)
    spans = zip(starts, pairwise([*offsets, len(text)]), strict=True)
    return [Piece(text[begin:end], bool(sample.supervised[start])) for start, (begin, end) in spans]


def first_rows(rows: Mixture[Item], count: int) -> Iterator[tuple[str, Item]]:
    """Yields `count` rows with their headings: the first of each source, in numbers as equal as the sizes allow."""
    longest = max(map(len, rows.splits.values()))
    in_turn = (name for index in range(longest) for name, split in rows.splits.items() if index < len(split))
    taken = Counter(islice(in_turn, min(count, len(rows))))
    for name, split in rows.splits.items():
        for index in range(taken[name]):
            yield f"{name}, training row {index + 1}", split[index]


def describe_lengths(rows: Mixture[Item], row_type: RowType[Any, Item]) -> str:
    """Returns the token counts of the rows, each counted once whatever its weight, and a histogram of their lengths."""
    lengths = rows.lengths()
    total = int(lengths.sum())
    supervised = ""
    if row_type.is_supervised:
        stride = math.ceil(len(rows) / _MAX_ROWS_COUNTED)
        counted = (sample for index in range(0, len(rows), stride) for sample in row_type.as_samples(rows[index]))
        num_supervised, num_tokens = np.sum([(sample.num_supervised, len(sample)) for sample in counted], axis=0)
        count = f"{num_supervised:,}" if stride == 1 else f"about {round(total * num_supervised / num_tokens):,}"
        supervised = f", of which {count} are supervised ({num_supervised / num_tokens:.1%})"
    heading = (
        f"The training rows have {total:,} tokens{supervised}.\n"
        f"Tokens in a row: at least {lengths.min():,}, median {np.median(lengths):,.0f}, at most {lengths.max():,}"
    )
    return "\n  ".join([heading, *_histogram(lengths)])


def _histogram(lengths: NDArray[np.int64]) -> list[str]:
    shortest = int(lengths.min())
    width = math.ceil((int(lengths.max()) - shortest + 1) / _MAX_BINS)
    counts = np.bincount((lengths - shortest) // width).tolist()
    starts = range(shortest, shortest + width * len(counts), width)
    labels = [f"{start:,}-{start + width - 1:,}" if width > 1 else f"{start:,}" for start in starts]
    bars = ["#" * math.ceil(_BAR_WIDTH * count / max(counts)) for count in counts]
    return [
        f"{label:>{len(labels[-1])}} |{bar:<{_BAR_WIDTH}} {count:,}"
        for label, bar, count in zip(labels, bars, counts, strict=True)
    ]
