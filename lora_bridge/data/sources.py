"""Finds where a recipe's rows come from: files, generated data, or a data set that the `datasets` library loads.

Every source yields its `rows`, and has a `content_hash` that goes into the cache's key.
"""

import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lora_bridge.data.files import DATA_SUFFIXES, lone_json_value, read_file, without_nulls
from lora_bridge.data.folders import added_to_training, data_files, files_by_split, list_files, needs_datasets_library
from lora_bridge.data.generated import PREFIX, generated_rows
from lora_bridge.data.rows import Row, warn_once
from lora_bridge.data.table_rows import HeaderTest
from lora_bridge.errors import UserError, did_you_mean
from lora_bridge.recipe.schema import DataSection

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_MAX_NAMED_FILES = 20


@dataclass
class FileSource:
    """Reads the rows of one local file."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def content_hash(self) -> str:
        try:
            with self.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error}. Check its permissions.") from None

    def rows(self, is_header: HeaderTest) -> Iterator[Row]:
        return read_file(self.path, is_header)


@dataclass
class FilesSource:
    """Reads the files of a folder's split or of a glob in turn, each as it would be read alone.

    `parts` has the files of each term of a split such as "train[:100]+test". `left_out` are the files that the run
    does not use, and `added` those that it trains on beside files named as training data. Warnings name both.
    """

    name: str
    parts: Sequence[tuple[str, Sequence[Path]]]
    left_out: Sequence[Path]
    has_splits: bool
    added: Sequence[Path] = ()

    def __str__(self) -> str:
        return f"{self.name} ({'+'.join(term for term, _ in self.parts)})" if self.has_splits else self.name

    def content_hash(self) -> str:
        hashes = [(term, [FileSource(path).content_hash() for path in files]) for term, files in self.parts]
        return hashlib.sha256(repr(hashes).encode()).hexdigest()

    def rows(self, is_header: HeaderTest) -> Iterator[Row]:
        used = set(files_of(self))
        without_rows = {path for path in used if _holds_no_row(path, is_header)}
        if without_rows == used:  # Reading them gives the error that says what a row needs.
            without_rows = set()
        self._warn_of("leaves out", {*self.left_out, *without_rows})
        self._warn_of("takes, beside the files with 'train' in their names,", (used - without_rows) & {*self.added})
        for term, files in self.parts:
            yield from self._part_rows(term, [path for path in files if path not in without_rows], is_header)

    def _warn_of(self, action: str, files: set[Path]) -> None:
        if not files:
            return
        folder = self.name if self.has_splits else os.path.commonpath([path.absolute().parent for path in files])
        names = ", ".join(os.path.relpath(path, folder) for path in sorted(files)[:_MAX_NAMED_FILES])
        more = f" and {len(files) - _MAX_NAMED_FILES:,} more" if len(files) > _MAX_NAMED_FILES else ""
        warn_once(f"{self} {action} {names}{more}. To choose the files yourself, give a glob such as FOLDER/*.jsonl.")

    def _part_rows(self, term: str, files: Sequence[Path], is_header: HeaderTest) -> Iterator[Row]:
        def read_all() -> Iterator[Row]:
            return chain.from_iterable(read_file(path, is_header) for path in files)

        if "[" not in term:
            return read_all()
        from datasets import ReadInstruction

        sizes = {_split_name(term): sum(1 for _ in read_all())}
        try:
            (bounds,) = ReadInstruction.from_spec(term).to_absolute(sizes)
        except ValueError as error:
            raise UserError(f"Cannot slice {self}: {error}. Write it as train[:100] or train[10%:].") from None
        return islice(read_all(), bounds.from_, bounds.to)


def _holds_no_row(path: Path, is_header: HeaderTest) -> bool:
    value = lone_json_value(path)
    return value is not None and not (isinstance(value, dict) and is_header(list(value)))


def _split_name(term: str) -> str:
    return term.partition("[")[0]


@dataclass
class GeneratedSource:
    """Reads one split of `generated:NAME`."""

    name: str
    split: str

    def __str__(self) -> str:
        return f"{self.name} ({self.split})"

    def content_hash(self) -> str:
        return hashlib.sha256(repr(generated_rows(self.name, self.split)).encode()).hexdigest()

    def rows(self, is_header: HeaderTest) -> Iterator[Row]:
        for number, values in enumerate(generated_rows(self.name, self.split), start=1):
            yield Row(f"{self}, row {number}", values)


@dataclass
class DatasetSource:
    """Reads one split of a Hub data set, or of a folder that `needs_datasets_library`, through that library."""

    name: str
    subset: str | None
    split: str

    def __str__(self) -> str:
        return f"{self.name} ({self.split})"

    @cached_property
    def _dataset(self) -> Any:
        import datasets

        try:
            if Path(self.name, "dataset_dict.json").is_file():
                return datasets.load_from_disk(self.name)[self.split]
            if Path(self.name, "state.json").is_file():
                if self.split != "train":
                    raise ValueError("the folder holds a single split")
                return datasets.load_from_disk(self.name)
            return datasets.load_dataset(self.name, self.subset, split=self.split)
        except Exception as error:  # datasets, the Hub client, pyarrow and the network each raise their own kinds.
            raise UserError(
                f"Cannot load the data set {self}: {type(error).__name__}: {error.__cause__ or error}\n"
                "Check data.path, data.subset and the split; a Hub name needs the network, and perhaps `hf auth login`."
            ) from None

    def content_hash(self) -> str:
        # The data set's own fingerprint goes by names and modification times.
        digest = hashlib.sha256()
        for batch in self._dataset.with_format("arrow").iter(batch_size=1024):
            digest.update(repr(batch.to_pydict()).encode())
        return digest.hexdigest()

    def rows(self, is_header: HeaderTest) -> Iterator[Row]:
        for number, row in enumerate(self._dataset.with_format(None), start=1):
            yield Row(f"{self}, row {number}", {key: without_nulls(value) for key, value in row.items()})


Source = FileSource | FilesSource | GeneratedSource | DatasetSource


def _terms(split: str) -> list[str]:
    return split.replace(" ", "").split("+")


def _folder_source(key: str, folder: Path, split: str, splits_in_use: Sequence[str]) -> FilesSource:
    files = list_files(folder)
    wanted = {_split_name(term) for other in splits_in_use for term in _terms(other)}
    by_split = files_by_split(folder, data_files(files))
    if not by_split:
        raise UserError(f"{key}: the folder {folder} has no JSONL, JSON, CSV, Parquet or text file.")
    by_split.setdefault("all", list(dict.fromkeys(chain.from_iterable(by_split.values()))))
    for name in map(_split_name, _terms(split)):
        if name not in by_split:
            found = "; ".join(f"{other}: {paths[0].name}" for other, paths in by_split.items() if other != "all")
            raise UserError(
                f"{key}: no file in {folder} is of the split {name!r} (it has {found}). "
                "Choose one of these splits, or name the files with a glob such as FOLDER/*.jsonl."
            )
    used = {path for name in wanted for path in by_split.get(name, [])}
    parts = [(term, by_split[_split_name(term)]) for term in _terms(split)]
    added = added_to_training(folder, by_split.get("train", []))
    return FilesSource(str(folder), parts, [path for path in files if path not in used], has_splits=True, added=added)


def _glob_source(key: str, pattern: str) -> FilesSource:
    files = [Path(name) for name in sorted(glob.glob(pattern, recursive=True)) if not os.path.isdir(name)]
    if not files:
        raise UserError(f"{key}: no file matches {os.path.abspath(pattern)}.")
    used = data_files(files) or files
    return FilesSource(pattern, [("all", used)], list(set(files) - set(used)), has_splits=False)


def _source(key: str, name: str, subset: str | None, split: str, splits_in_use: Sequence[str]) -> Source:
    """Returns the source that `name` stands for. `splits_in_use` are all the splits that the run takes from it."""
    if name.startswith(PREFIX):
        return GeneratedSource(name, split)
    try:
        path = Path(name).expanduser()
        if name and path.is_dir():
            if subset not in (None, "default") or needs_datasets_library(path):
                return DatasetSource(str(path), subset, split)
            return _folder_source(key, path, split, splits_in_use)
        if path.is_file() or glob.escape(name) != name:
            if "[" in split:
                raise UserError(f"The split {split!r} cannot slice {path}, which is read whole. Remove it.")
            return FileSource(path) if path.is_file() else _glob_source(key, str(path))
        if _HUB_NAME.fullmatch(name) and path.suffix.lower() not in DATA_SUFFIXES:
            return DatasetSource(name, subset, split)
        hint = did_you_mean(path.name, (sibling.name for sibling in path.parent.glob("*")))
    except (OSError, RuntimeError) as error:
        raise UserError(f"{key}: cannot look for {name}: {error}") from None
    raise UserError(f"{key}: there is no file {path.absolute()}.{hint}")


def find_sources(section: DataSection) -> tuple[Source, Source | None]:
    """Returns the training source of a section with one path, and the held-out source if it has one of its own."""
    (path,) = (source.path for source in section.sources)
    if section.eval_path is None and section.eval_split is None:
        return _source("data.path", path, section.subset, section.split, [section.split]), None
    if section.eval_path not in (None, path):
        train = _source("data.path", path, section.subset, section.split, [section.split])
        held_out = find_held_out_source(section)
        return without_held_out_files(train, held_out), held_out
    eval_split = section.eval_split or "test"
    splits = [section.split, eval_split]
    train = _source("data.path", path, section.subset, section.split, splits)
    has_splits = train.has_splits if isinstance(train, FilesSource) else not isinstance(train, FileSource)
    if section.eval_path is None and not has_splits:
        raise UserError(
            f"data.eval_split is {section.eval_split!r}, but {train} has no splits. "
            "Name a file in data.eval_path, or set data.eval_split=null and hold rows out with data.eval_rows."
        )
    return train, _source("data.path", path, section.subset, eval_split, splits)


def find_held_out_source(section: DataSection) -> Source:
    """Returns the source that `data.eval_path` names."""
    split = section.eval_split or "test"
    return _source("data.eval_path", section.eval_path or "", None, split, [split])


def files_of(source: Source | None) -> list[Path]:
    """Returns the files that we read for a source ourselves, without the `datasets` library."""
    if isinstance(source, FilesSource):
        return [path for _, files in source.parts for path in files]
    return [source.path] if isinstance(source, FileSource) else []


def without_held_out_files(train: Source, held_out: Source | None) -> Source:
    """Takes the files that `data.eval_path` names out of the training folder or glob in which they lie."""
    if not isinstance(train, FilesSource):
        return train
    taken = {path.resolve() for path in files_of(held_out)}
    parts = [(term, [path for path in files if path.resolve() not in taken]) for term, files in train.parts]
    if not any(files for _, files in parts):  # To evaluate on the training data itself is the user's choice.
        return train
    left_out = [path for path in train.left_out if path.resolve() not in taken]
    return replace(train, parts=parts, left_out=left_out)
