"""Joins the tokenised rows of a recipe's sources into the training data and the held-out data of any task."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Generic, overload

import numpy as np
from numpy.typing import NDArray

from lora_bridge.data.encoder import Encoder
from lora_bridge.data.order import mixed_batch
from lora_bridge.data.parts import find_parts
from lora_bridge.data.row_type import Item, RowType
from lora_bridge.data.rows import warn_once
from lora_bridge.data.splits import Split, load_splits
from lora_bridge.data.template import Template
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# An epoch's order takes 8 bytes a row, and weights must not make that more than a machine has.
_MAX_REPEATED_ROWS = 100_000_000


class Mixture(Sequence[Item]):
    """A sequence of the rows of one or more named sources, end to end, which also says what each step trains on.

    A source's quota is the number of its rows in an epoch: its size times its weight.
    """

    def __init__(self, splits: dict[str, Split[Item]], weights: Sequence[float] | None = None) -> None:
        self.splits = splits
        self._weights = weights or [1.0] * len(splits)
        self._sizes = [len(split) for split in splits.values()]
        self._starts = [0, *accumulate(self._sizes)]
        self._quotas = [max(1, round(size * weight)) for size, weight in zip(self._sizes, self._weights, strict=True)]
        self.rows_per_epoch = sum(self._quotas)

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        place = range(len(self))[index]
        source = bisect_right(self._starts, place) - 1
        return list(self.splits.values())[source][place - self._starts[source]]

    @property
    def fingerprint(self) -> str:
        """A hash that changes only if what would be trained on changes, which includes the weights."""
        return self._joined([split.fingerprint for split in self.splits.values()])

    @property
    def fields_fingerprint(self) -> str:
        """A hash of the columns that a reward can read, which `fingerprint` does not cover."""
        return self._joined([split.fields_fingerprint for split in self.splits.values()])

    def places(self, batch_size: int, step: int, *, seed: int, shuffle: bool) -> list[tuple[str, int]]:
        """Returns the source's name, and the index in that source, of each row of `step` (from 1)."""
        names = list(self.splits)
        batch = mixed_batch(self._sizes, self._quotas, batch_size, step, seed=seed, shuffle=shuffle)
        return [(names[source], row) for source, row in batch]

    def slices(self) -> dict[str, slice]:
        """Returns where each source's rows lie in this sequence."""
        return {name: slice(*ends) for name, ends in zip(self.splits, pairwise(self._starts), strict=True)}

    def lengths(self) -> NDArray[np.int64]:
        """Returns the number of tokens that the cache holds for each row."""
        return np.concatenate([split.lengths() for split in self.splits.values()])

    def largest_token(self) -> tuple[int, str]:
        """Returns the largest token id in the sources' rows, and the location of a row that has it."""
        return max(split.largest_token() for split in self.splits.values())

    def map(self, change: Callable[[Item], Item]) -> "Mixture[Item]":
        """Returns the same rows with `change` applied to each as it is read. The fingerprint stays the same."""
        return Mixture({name: split.map(change) for name, split in self.splits.items()}, self._weights)

    def summary(self) -> str:
        """Returns text for the log, such as "992 rows kept, 8 too long", with a line for each of several sources."""
        if len(self.splits) == 1:
            return next(iter(self.splits.values())).summary()
        lines = [f"{name}: {split.summary()}" for name, split in self.splits.items()]
        return "\n  ".join([f"{len(self):,} rows of {len(lines)} sources", *lines])

    def describe_epoch(self) -> str | None:
        """Returns each source's share of an epoch's rows and tokens, or None if an epoch is one source's rows."""
        if self._is_plain:
            return None
        splits = self.splits.values()
        tokens = [split.lengths().mean() * quota for split, quota in zip(splits, self._quotas, strict=True)]
        lines = [
            f"{name}: weight {weight:g}, {quota:,} rows, {quota / self.rows_per_epoch:.1%} of the rows and "
            f"{count / sum(tokens):.1%} of the tokens"
            for name, weight, quota, count in zip(self.splits, self._weights, self._quotas, tokens, strict=True)
        ]
        return "\n  ".join([f"An epoch has {self.rows_per_epoch:,} rows:", *lines])

    @property
    def _is_plain(self) -> bool:
        return self._quotas == [len(self)] and len(self.splits) == 1

    def _joined(self, hashes: list[str]) -> str:
        return hashes[0] if self._is_plain else hashlib.sha256(repr([hashes, self._quotas]).encode()).hexdigest()


@dataclass(frozen=True)
class Data(Generic[Item]):
    """Holds a run's training rows, and its held-out rows if the recipe asks for some."""

    train: Mixture[Item]
    eval: Mixture[Item] | None

    @property
    def longest(self) -> int:
        """The number of tokens in the longest row, held out or not."""
        return max(int(rows.lengths().max()) for rows in (self.train, self.eval) if rows)

    @property
    def is_mixed(self) -> bool:
        """Whether there are several sources, so that metrics are also reported for each."""
        return len(self.train.splits) > 1

    def summary(self) -> str:
        """Returns the lines that a run prints about its data."""
        held_out = f"Held-out data: {self.eval.summary()}" if self.eval else None
        return "\n".join(
            filter(None, [f"Training data: {self.train.summary()}", held_out, self.train.describe_epoch()])
        )


def load_data(
    row_type: RowType[Any, Item],
    section: DataSection,
    tokenizer: "PreTrainedTokenizerBase",
    stop_token_ids: Collection[int] = (),
) -> Data[Item]:
    """Returns the rows of all of the section's sources, tokenising those that are not in the cache."""
    parts = find_parts(section)
    template = Template(section, tokenizer, stop_token_ids if row_type.is_supervised else ())
    encoder = Encoder(tokenizer)
    train = {}
    held_out = {}
    for part in parts:
        training_rows, held_out_rows = load_splits(row_type, part, template, encoder)
        if training_rows is not None:
            train[part.name] = training_rows
        if held_out_rows is not None:
            held_out[part.name] = held_out_rows
    weights = [part.weight for part in parts if part.train is not None]
    mixture = Mixture(train, weights)
    _check_weights(mixture, weights)
    return Data(mixture, Mixture(held_out) if held_out else None)


def _check_weights(mixture: Mixture[Any], weights: Sequence[float]) -> None:
    meaning = "A weight is how many times an epoch goes through a source, and not its share"
    if mixture.rows_per_epoch - len(mixture) > _MAX_REPEATED_ROWS:
        raise UserError(
            f"data.path: the weights make an epoch of {mixture.rows_per_epoch:,} rows, and may add at most "
            f"{_MAX_REPEATED_ROWS:,}. {meaning}. Divide them all by one number."
        )
    if len(weights) > 1 and (min(weights) > 1 or max(weights) < 1):
        warn_once(f"Every weight in data.path is {'above' if min(weights) > 1 else 'below'} 1. {meaning}.")
