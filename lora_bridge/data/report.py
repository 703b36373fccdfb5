"""Collects what happened to a source's rows on their way into the cache, for the summary that a run prints."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

_MAX_NAMES = 40
_MAX_NAME_CHARS = 40
# Stands for the source in a stored location, since a cache entry outlives a move of its file.
_SOURCE = "\0"


class Unused(NamedTuple):
    """Names something in a row that nothing read. `kind` heads its list in the summary, as in "unused columns"."""

    kind: str
    name: str


# What there is to say of one row. A string completes "3 rows ...", as in "have reasoning that the template leaves out".
Remark = str | Unused


@dataclass
class Report:
    """Holds the counts and remarks of one source. All its values are JSON's, so that the cache can store them."""

    counts: dict[str, int] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)  # for a counted remark, the first row that it applies to
    unused: dict[str, list[str]] = field(default_factory=dict)
    largest_token: int = -1
    largest_token_row: str = ""

    def add(self, remarks: Iterable[Remark], where: str) -> None:
        """Records the remarks on the row at `where`. One that is repeated counts once."""
        for remark in dict.fromkeys(remarks):
            if isinstance(remark, str):
                self.counts[remark] += 1
                self.examples.setdefault(remark, where)
            elif len(names := self.unused.setdefault(remark.kind, [])) <= _MAX_NAMES and remark.name not in names:
                names.append(remark.name)

    def add_tokens(self, token_ids: list[int], where: str) -> None:
        if (largest := max(token_ids, default=-1)) > self.largest_token:
            self.largest_token = largest
            self.largest_token_row = where

    def forget_source(self, source: str) -> None:
        """Takes the source's name out of the locations. `located` puts its present name back."""
        self.examples = {remark: _without(source, where) for remark, where in self.examples.items()}
        self.largest_token_row = _without(source, self.largest_token_row)

    def counts_text(self, always: Iterable[str], source: str) -> str:
        """Returns the summary's counts, each with the location of the first row that it counted.

        Those in `always` come first, and are shown even if 0.
        """
        texts = []
        for what, count in (dict.fromkeys(always, 0) | self.counts).items():
            example = f" (first: {located(self.examples[what], source)})" if what in self.examples else ""
            texts.append(f"{count:,} {what}{example}")
        return ", ".join(texts)

    def unused_text(self) -> str:
        """Returns text to follow the counts, such as "; unused columns: 'id'"."""
        text = ""
        for kind, names in self.unused.items():
            shown = ", ".join(repr(name[:_MAX_NAME_CHARS]) for name in names[:_MAX_NAMES])
            text += f"; {kind}: {shown}{' and more' if len(names) > _MAX_NAMES else ''}"
        return text


def _without(source: str, where: str) -> str:
    return _SOURCE + where.removeprefix(source) if where.startswith(source) else where


def located(where: str, source: str) -> str:
    """Returns a cached row location with the source's present name put back in. It undoes `forget_source`."""
    return where.replace(_SOURCE, source, 1)
