"""Decides which files of a folder hold rows, and to which split each belongs.

A folder that is divided into splits is read by the `datasets` library's conventions for names, and in its order.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from lora_bridge.data.decoding import format_suffix
from lora_bridge.data.files import ROW_SUFFIXES, lone_json_value

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SEPARATOR = r"[-._ 0-9/]"
_ANY_WORD = "|".join(word for words in _SPLIT_WORDS.values() for word in words)
_SPLIT_WORD = re.compile(rf"(?:^|(?<={_SEPARATOR}))(?:{_ANY_WORD})(?={_SEPARATOR})")
# Such as train.jsonl, train-001-of-004.csv, or anything in a folder called train.
_ONLY_A_SPLIT_WORD = re.compile(rf"(?:^|/)(?:{_ANY_WORD})(?:[-_ 0-9]|of)*(?:/|\.[^/]*$)")
_HELD_OUT_WORDS = "|".join([*_SPLIT_WORDS["validation"], *_SPLIT_WORDS["test"], "h[eo]ld[-_ ]?out"])
_HELD_OUT = re.compile(rf"(?:^|{_SEPARATOR})(?:{_HELD_OUT_WORDS})(?:set)?{_SEPARATOR}")
_HUB_SHARD = re.compile(r"data/([\w.]+)-\d{5}-of-\d{5}[^/]*")
_DATA_CARD = re.compile(rb"^(configs|dataset_info):", re.MULTILINE)
_NEVER_DATA = ("README.md", "_SUCCESS")


def list_files(folder: Path) -> list[Path]:
    """Returns the files below `folder`, sorted. A link to a folder is listed, and not followed.

    It skips hidden files and folders, folders whose name starts with `__`, and the names in `_NEVER_DATA`.
    """

    def fail(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, files in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        found += [Path(parent, name) for name in files + links if name[0] != "." and name not in _NEVER_DATA]
    return sorted(found, key=str)


def needs_datasets_library(folder: Path) -> bool:
    """Tells whether a folder comes from `save_to_disk`, has a data card, or has its rows in Arrow files or archives."""
    card = folder / "README.md"
    if (folder / "dataset_dict.json").is_file() or (card.is_file() and _DATA_CARD.search(card.read_bytes())):
        return True
    files = list_files(folder)
    if (folder / "state.json").is_file() and any(path.suffix == ".arrow" for path in files):
        return True
    has_other_formats = any(path.suffix in (".arrow", ".zip", ".lz4") for path in files)
    return has_other_formats and not any(_is_table_of_rows(path) for path in files)


def data_files(files: Sequence[Path]) -> list[Path]:
    """Returns those of `files` that may hold rows.

    Text files count only where there is nothing else, since beside JSONL they are notes. Of files that differ only in
    their format, such as train.parquet and train.csv, one counts.
    """
    suffixes = [*ROW_SUFFIXES] if any(map(_is_table_of_rows, files)) else [*ROW_SUFFIXES, ".txt"]
    candidates = [path for path in files if format_suffix(path) in suffixes]
    chosen: dict[str, Path] = {}
    for path in sorted(candidates, key=lambda path: suffixes.index(format_suffix(path))):
        stem = path.name[: path.name.lower().rindex(format_suffix(path))]
        chosen.setdefault(os.path.join(path.parent, stem), path)
    return sorted(chosen.values(), key=str)


def files_by_split(folder: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    """Returns the files of each split, in the order in which they are read.

    Unless the folder is plainly divided into splits, a file whose name has no split in it is training data too,
    except for one that is named as held out, such as holdout.jsonl.
    """
    names = {path: path.relative_to(folder).as_posix() for path in files}
    splits: dict[str, list[Path]] = {}
    for path, name in names.items():
        if shard := _HUB_SHARD.fullmatch(name):
            splits.setdefault(shard[1], []).append(path)
    if splits:
        return splits
    names = {path: name.lower() for path, name in names.items()}
    folder_names = {path: name.rpartition("/")[0] + "/" for path, name in names.items()}
    splits = _by_split_word(folder_names) or _by_split_word(names)
    named = {path for paths in splits.values() for path in paths}
    others = [path for path in files if path not in named]
    if _is_divided(splits, names, others):
        return splits
    training = splits.get("train", []) + [path for path in others if not _HELD_OUT.search(names[path])]
    if training:
        splits["train"] = sorted(training, key=str)
    elif others and not splits:  # With no other files, these are the ones that the user means.
        splits["train"] = others
    return splits


def added_to_training(folder: Path, training_files: Sequence[Path]) -> list[Path]:
    """Returns the training files that are not named as such, if some others are."""
    names = {path: path.relative_to(folder).as_posix().lower() for path in training_files}
    named = set(_by_split_word(names).get("train", []))
    return [path for path in training_files if path not in named] if named else []


def _is_table_of_rows(path: Path) -> bool:
    return format_suffix(path) in ROW_SUFFIXES and lone_json_value(path) is None


def _by_split_word(names: dict[Path, str]) -> dict[str, list[Path]]:
    """Returns, for each split, the files whose name has a word for it.

    They are in the order of `_SPLIT_WORDS`, and for each word, names that start with it come first.
    """
    splits = {}
    for split, words in _SPLIT_WORDS.items():
        patterns = [rf"{before}{word}{_SEPARATOR}" for word in words for before in ("(^|/)", _SEPARATOR)]
        paths = [path for pattern in patterns for path, name in names.items() if re.search(pattern, name)]
        if paths:
            splits[split] = list(dict.fromkeys(paths))
    return splits


def _is_divided(splits: dict[str, list[Path]], names: dict[Path, str], others: Sequence[Path]) -> bool:
    """Tells whether the training files are meant as the whole training split, and do not merely have the word.

    They are if every file names a split, or one is called just `train`, or one has a counterpart in another split.
    """
    if "train" not in splits:
        return False
    held_out = [path for split, paths in splits.items() if split != "train" for path in paths]
    counterparts = {_SPLIT_WORD.sub("", names[path]) for path in held_out}
    # A lone JSON value, such as stats.json, says nothing, unless the rows themselves are kept one to a file.
    other_rows = filter(_is_table_of_rows, others) if any(map(_is_table_of_rows, splits["train"])) else others
    return not any(other_rows) or any(
        _ONLY_A_SPLIT_WORD.search(names[path]) or _SPLIT_WORD.sub("", names[path]) in counterparts
        for path in splits["train"]
    )
