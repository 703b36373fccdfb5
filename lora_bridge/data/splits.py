"""Tokenises one source's training and held-out rows through the cache. Tasks differ only in their `RowType`."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from lora_bridge.data.encoder import Encoder, Rendered
from lora_bridge.data.order import permutation
from lora_bridge.data.parts import Part
from lora_bridge.data.report import Remark, Report, Unused, located
from lora_bridge.data.row_type import Example, Item, RowType
from lora_bridge.data.rows import RowError
from lora_bridge.data.sources import DatasetSource, FileSource, Source
from lora_bridge.data.store import Record, Store, cached_store
from lora_bridge.data.template import Template
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection
from lora_bridge.terminal import show

TOO_LONG = "too long"
NOTHING_TO_SUPERVISE = "with nothing to supervise"
_CUT = "cut to data.max_length"
_REPORT_EVERY_ROWS = 50_000
_BATCH_ROWS = 256
_BATCH_CHARS = 1 << 20
_KEYS_THAT_CHANGE_TOKENS = {"columns", "system_prompt", "template_args", "max_length", "too_long"}


@dataclass(frozen=True, eq=False)
class Split(Sequence[Item]):
    """A sequence of tokenised rows, each read from the cache when it is indexed.

    `fingerprint` changes only if what would be trained on changes. Checkpoints store it to notice different data.
    """

    _store: Store
    _indices: range | NDArray[np.integer]
    _from_record: Callable[[NDArray[np.int64], bytes], Item]
    _counts_text: str
    _unused_text: str
    _source: str
    fingerprint: str

    @property
    def fields_fingerprint(self) -> str:
        """A hash of the columns that a reward can read, which `fingerprint` does not cover."""
        return self._store.fields_fingerprint

    def lengths(self) -> NDArray[np.int64]:
        """Returns the number of tokens that the cache holds for each row."""
        return self._store.lengths()[np.asarray(self._indices)]

    def largest_token(self) -> tuple[int, str]:
        """Returns the largest token id in the source's rows, and the location of a row that has it."""
        report = self._store.report
        return report.largest_token, located(report.largest_token_row, self._source)

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        return self._from_record(*self._store.read(int(self._indices[index])))

    def map(self, change: Callable[[Item], Item]) -> "Split[Item]":
        """Returns the same rows with `change` applied to each as it is read. The fingerprint stays the same."""
        return replace(self, _from_record=lambda token_ids, extra: change(self._from_record(token_ids, extra)))

    def summary(self) -> str:
        """Returns a line for the log, such as "992 rows kept, 8 too long"."""
        return f"{len(self):,} rows kept, {self._counts_text}{self._unused_text}"


def _name_of(source: Source) -> str:
    """Returns the path or name with which the locations of a source's rows start."""
    return str(source.path) if isinstance(source, FileSource) else source.name


def _batches(
    row_type: RowType[Example, Any], source: Source, section: DataSection, template: Template, max_rows: int
) -> Iterator[list[tuple[str, Example, list[Rendered], list[Remark]]]]:
    """Yields (location, example, rendered texts, remarks) in batches, as the tokenizer is faster on many at once."""
    batch = []
    size = 0
    for where, example, unused in row_type.read(source, section):
        try:
            texts = row_type.render(template, example)
        except RowError as error:
            raise error.at(where) from None
        remarks: list[Remark] = [Unused(row_type.unused_columns, name) for name in unused]
        for rendered in texts:
            remarks += rendered.remarks
            size += len(rendered.text)
        batch.append((where, example, texts, remarks))
        if len(batch) == max_rows or size > _BATCH_CHARS:
            yield batch
            batch = []
            size = 0
    yield batch


def _records(
    row_type: RowType[Any, Any],
    source: Source,
    section: DataSection,
    template: Template,
    encoder: Encoder,
    limit: int | None,
    report: Report,
) -> Iterator[Record]:
    """Yields the records of up to `limit` rows, applying `data.too_long` and noting what is lost in `report`."""
    counts = report.counts
    kept = 0
    # With a limit, no row is rendered or counted beyond the last one kept.
    for batch in _batches(row_type, source, section, template, 1 if limit else _BATCH_ROWS):
        encoded = encoder.encode([rendered for _, _, texts, _ in batch for rendered in texts])
        for where, example, texts, remarks in batch:
            if remarks:
                report.add(remarks, where)
            own = [next(encoded) for _ in texts]
            length = max(len(text.token_ids) for text in own)
            too_long = length > section.max_length
            if too_long and section.too_long == "error":
                raise UserError(
                    f"{where}: the row has {length:,} tokens, and data.max_length is {section.max_length:,}. "
                    "Raise that, or set data.too_long to skip or truncate."
                )
            if too_long and section.too_long == "skip":
                counts[TOO_LONG] += 1
            elif isinstance(record := row_type.to_record(example, own, section.max_length), str):
                counts[TOO_LONG if too_long else record] += 1
            else:
                if too_long:
                    counts[_CUT] += 1
                report.add_tokens(record.token_ids, where)
                yield record
                kept += 1
                if kept % _REPORT_EVERY_ROWS == 0:
                    show(f"Tokenised {kept:,} rows of {source}", file=sys.stderr)
                if kept == limit:
                    return
    if not kept:
        if not counts:
            raise UserError(f"{source} has no rows. Add some, or name other data.")
        fix = (
            f"Raise data.max_length ({section.max_length})." if TOO_LONG in counts else "Rows need an answer or a text."
        )
        summary = report.counts_text(row_type.always_reported, str(source)) + report.unused_text()
        raise UserError(f"No row of {source} is left: {summary}. {fix}")


def load_splits(
    row_type: RowType[Any, Item], part: Part, template: Template, encoder: Encoder
) -> tuple[Split[Item] | None, Split[Item] | None]:
    """Returns the part's training split and its held-out split, where it has them."""
    section = part.section
    settings = [
        row_type.cache_name,
        section.model_dump(include=_KEYS_THAT_CHANGE_TOKENS),
        template.identity(),
        encoder.content_hash(),
    ]

    def load(source: Source, limit: int | None) -> Split[Item]:
        content_hash = source.content_hash()
        name = _name_of(source)

        def produce(report: Report) -> Iterator[Record]:
            yield from _records(row_type, source, section, template, encoder, limit, report)
            report.forget_source(name)
            # Otherwise these rows would be cached under the hash of others. `datasets` reads from a copy of its own.
            if not isinstance(source, DatasetSource) and source.content_hash() != content_hash:
                raise UserError(f"{source} changed while it was being read. Start again once it is complete.")

        store = cached_store([settings, content_hash, limit], produce)
        texts = (store.report.counts_text(row_type.always_reported, name), store.report.unused_text())
        return Split(store, range(len(store)), row_type.from_record, *texts, name, store.fingerprint)

    train = load(part.train, None) if part.train else None
    if part.held_out is not None:
        return train, load(part.held_out, section.eval_rows)
    return _hold_out(train, section.eval_rows) if train and section.eval_rows else (train, None)


def _hold_out(whole: Split[Item], count: int) -> tuple[Split[Item], Split[Item]]:
    """Splits `count` rows off for evaluation, and returns the rest and those.

    They are drawn at random, since the data may be sorted, but with a fixed seed, so every run holds out the same.
    """
    if count >= len(whole):
        raise UserError(
            f"data.eval_rows is {count}, which leaves none of the {len(whole)} rows of {whole._source} to train on. "
            "Lower it."
        )
    order = permutation(len(whole), 0, 0)

    def part(indices: NDArray[np.integer], name: str, counts_text: str) -> Split[Item]:
        fingerprint = hashlib.sha256(f"{whole.fingerprint} {name} {count}".encode()).hexdigest()
        return replace(whole, _indices=np.sort(indices), _counts_text=counts_text, fingerprint=fingerprint)

    return (
        part(order[:-count], "train", f"{whole._counts_text}, {count:,} held out"),
        replace(part(order[-count:], "eval", "held out of the training data"), _unused_text=""),
    )
