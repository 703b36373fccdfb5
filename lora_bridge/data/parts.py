"""Takes a recipe's `data` section apart into its sources, each with a name and the settings that it is read with."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lora_bridge.data.rows import warn_once
from lora_bridge.data.sources import Source, files_of, find_held_out_source, find_sources, without_held_out_files
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection, SourceSection

_SHARED_HELD_OUT = "held-out"


@dataclass(frozen=True)
class Part:
    """Holds one entry of `data.path`, or the held-out data that all entries share, which has no `train` source."""

    name: str
    weight: float
    section: DataSection
    train: Source | None
    held_out: Source | None

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.train, self.held_out) if source is not None]


def find_parts(section: DataSection) -> list[Part]:
    """Returns the parts in the recipe's order. No file that an `eval_path` names is left in a folder or a glob."""
    entries = section.sources
    shares_held_out = len(entries) > 1 and section.eval_path is not None
    # Beside an eval_path, the other two keys say which of its rows to take.
    defaults = section.without_held_out() if shares_held_out else section
    parts = []
    for name, entry in zip(_names(entries), entries, strict=True):
        own = defaults.for_source(entry)
        parts.append(Part(name, entry.weight, own, *find_sources(own)))
    if shares_held_out:
        parts.append(Part(_SHARED_HELD_OUT, 1, section, None, find_held_out_source(section)))
    for other in [part for part in parts if part.section.eval_path not in (None, part.section.path)]:
        parts = [replace(p, train=without_held_out_files(p.train, other.held_out)) if p.train else p for p in parts]
    _warn_of_shared_files(parts)
    return parts


def _names(entries: Sequence[SourceSection]) -> list[str]:
    """Returns each entry's own name, or else the end of its path, numbered where two would be the same."""
    given = Counter([_SHARED_HELD_OUT, *(entry.name for entry in entries if entry.name)])
    if repeated := [name for name, count in given.items() if count > 1]:
        raise UserError(f"data.path: the name {repeated[0]!r} is taken. Give each source a name of its own.")
    names = [entry.name or _short_name(entry.path) for entry in entries]
    counts = Counter([_SHARED_HELD_OUT, *names])
    numbered = enumerate(zip(names, entries, strict=True), start=1)
    return [name if entry.name or counts[name] == 1 else f"{name}#{number}" for number, (name, entry) in numbered]


def _short_name(text: str) -> str:
    """Returns a path's last part. If that says little, as `*.jsonl` and `train.csv` do, its folder comes first."""
    path = Path(text)
    return f"{path.parent.name}/{path.name}".lstrip("/") if path.name.startswith(("*", "train.")) else path.name


def _warn_of_shared_files(parts: Sequence[Part]) -> None:
    owners: dict[Path, str] = {}
    for part in parts:
        if part.train is None or "[" in part.section.split:  # Two slices of one file may well be apart.
            continue
        for path in files_of(part.train):
            if (owner := owners.setdefault(path.resolve(), part.name)) != part.name:
                warn_once(
                    f"{path} is in both {owner} and {part.name}. Its rows count twice, and those that one source "
                    "holds out may be trained on in the other. To repeat a source, give it a weight."
                )
                break
