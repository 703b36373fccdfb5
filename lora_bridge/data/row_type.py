"""Defines `RowType`, which is all that the data code knows about a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from lora_bridge.data.cells import Cells, is_filled
from lora_bridge.data.columns import ColumnRoles, check_no_field_lost, has_usual_names
from lora_bridge.data.encoder import Encoded, Rendered
from lora_bridge.data.rows import RowError, check_limits, plain_name
from lora_bridge.data.sample import Sample
from lora_bridge.data.sources import Source
from lora_bridge.data.store import Record
from lora_bridge.data.template import Template
from lora_bridge.recipe.schema import ColumnsSection, DataSection

Example = TypeVar("Example")
Item = TypeVar("Item")


class RowType(ABC, Generic[Example, Item]):
    """Says which columns a task needs, and how a row becomes what the task trains on.

    A row passes through the abstract methods in the order in which they are listed. An `Example` is the row's content
    as text, a `Record` is its tokens in the cache, and an `Item` is what the task gets back from the cache.
    """

    # Part of the cache's key, so that two row types never share an entry. Changing it discards users' caches.
    cache_name: str
    # The reasons for dropping a row that a split's summary shows even when their count is 0.
    always_reported: tuple[str, ...]
    # What the summary calls the columns that `parse` did not read.
    unused_columns = "unused columns"
    # False for prompts, whose answers are sampled later.
    is_supervised = True

    @abstractmethod
    def find_columns(self, names: tuple[str, ...], columns: ColumnsSection) -> ColumnRoles:
        """Gives each role to one of a row's column `names`. Raises RowError if one is missing or ambiguous."""

    @abstractmethod
    def parse(self, values: dict[str, Any], roles: ColumnRoles, section: DataSection) -> Example:
        """Builds the example from a row's values. Raises RowError if they cannot be used.

        A value counts as used once it is read with `values[name]`. The summary names the other columns.
        """

    @abstractmethod
    def render(self, template: Template, example: Example) -> list[Rendered]:
        """Returns the texts to tokenise, with the spans to supervise. `data.max_length` limits each of them."""

    @abstractmethod
    def to_record(self, example: Example, texts: list[Encoded], max_length: int) -> Record | str:
        """Returns what to cache, each text cut to `max_length` tokens, or the summary's reason for dropping the row."""

    @abstractmethod
    def from_record(self, token_ids: NDArray[np.int64], extra: bytes) -> Item:
        """Builds the task's item from a cached record."""

    @abstractmethod
    def as_samples(self, item: Item) -> list[Sample]:
        """Returns the token sequences that the model sees of an item, for `lora-bridge preview`."""

    def read(self, source: Source, section: DataSection) -> Iterator[tuple[str, Example, list[str]]]:
        """Yields each row's location, such as "train.jsonl, line 7", its example and its unused columns."""
        first: tuple[str, ColumnRoles] | None = None
        for where, raw in source.rows(partial(self._is_header, columns=section.columns)):
            try:
                check_limits(raw)
                roles, example, unused = self._parse_any_shape(raw, section)
            except RowError as error:
                raise error.at(where) from None
            first = first or (where, roles)
            if roles is not first[1]:
                check_no_field_lost((where, roles), first)
                check_no_field_lost(first, (where, roles))
            yield where, example, unused

    def _parse_any_shape(self, row: dict[str, Any], section: DataSection) -> tuple[ColumnRoles, Example, list[str]]:
        """Parses a row, if need be without its empty columns: a table of mixed shapes gives each row all columns."""
        cells = Cells(row)
        try:
            return self._parse_as(self.find_columns(tuple(cells), section.columns), cells, section)
        except RowError as error:
            cells = Cells(row)  # The failed attempt has marked some as used.
            try:
                roles = self.find_columns(tuple(name for name in cells if is_filled(cells.get(name))), section.columns)
            except RowError:
                raise error from None
            return self._parse_as(roles, cells, section)

    def _parse_as(
        self, roles: ColumnRoles, cells: Cells, section: DataSection
    ) -> tuple[ColumnRoles, Example, list[str]]:
        return roles, self.parse(cells, roles, section), cells.unused()

    def _is_header(self, cells: list[str], columns: ColumnsSection) -> bool:
        """Tells a table's header from a title above it. An ambiguous header counts, so that its error is shown."""
        names = tuple(map(plain_name, cells))
        if has_usual_names(names):
            return True
        try:
            self.find_columns(names, columns)
        except RowError:
            return False
        return True
