"""Finds where a recipe's rows come from: a file, generated data, or a folder or Hub name that `datasets` loads.

Every source yields its `rows`, and has a `content_hash` that goes into the cache's key.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lora_bridge.data.files import DATA_SUFFIXES, read_file, without_nulls
from lora_bridge.data.generated import PREFIX, generated_rows
from lora_bridge.data.rows import Row
from lora_bridge.data.table_rows import HeaderTest
from lora_bridge.errors import UserError, did_you_mean
from lora_bridge.recipe.schema import DataSection

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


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
    """Reads one split of a folder or a Hub data set, through the `datasets` library."""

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


Source = FileSource | GeneratedSource | DatasetSource


def _source(key: str, name: str, subset: str | None, split: str) -> Source:
    if name.startswith(PREFIX):
        return GeneratedSource(name, split)
    try:
        path = Path(name).expanduser()
        if path.is_file():
            if "[" in split:
                raise UserError(f"The split {split!r} cannot slice the file {path}, which is read whole. Remove it.")
            return FileSource(path)
        if name and path.is_dir():
            return DatasetSource(str(path), subset, split)
        if _HUB_NAME.fullmatch(name) and path.suffix.lower() not in DATA_SUFFIXES:
            return DatasetSource(name, subset, split)
        hint = did_you_mean(path.name, (sibling.name for sibling in path.parent.glob("*")))
    except (OSError, RuntimeError) as error:
        raise UserError(f"{key}: cannot look for {name}: {error}") from None
    raise UserError(f"{key}: there is no file {path.absolute()}.{hint}")


def find_sources(section: DataSection) -> tuple[Source, Source | None]:
    """Returns the source of the training data, and that of the held-out data if it has one of its own."""
    train = _source("data.path", section.path, section.subset, section.split)
    if section.eval_path is not None:
        subset = section.subset if section.eval_path == section.path else None
        return train, _source("data.eval_path", section.eval_path, subset, section.eval_split or "test")
    if section.eval_split is None:
        return train, None
    if isinstance(train, FileSource):
        raise UserError(
            f"data.eval_split is {section.eval_split!r}, but the file {train} has no splits. "
            "Name a file in data.eval_path, or set data.eval_split=null and hold rows out with data.eval_rows."
        )
    return train, _source("data.path", section.path, section.subset, section.eval_split)
