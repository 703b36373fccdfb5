"""Builds a recipe from its file, the files that it extends and its overrides, and writes a recipe out as YAML."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lora_bridge.errors import UserError
from lora_bridge.recipe.data_path import DATA_PATH, parse_data_path, read_data_path
from lora_bridge.recipe.keys import KEYS, SECTIONS, RecipeKey, describe_unknown, mapping_that_holds
from lora_bridge.recipe.locations import (
    CODE_KEYS,
    INPUT_PATH_KEYS,
    absolute,
    find_recipe,
    is_shipped_folder,
    resolve_code,
    resolve_input,
)
from lora_bridge.recipe.other_trainers import advice_for
from lora_bridge.recipe.schema import Recipe
from lora_bridge.recipe.secrets import holds_secret, redact
from lora_bridge.recipe.yaml_text import MAX_BYTES, Unquoted, format_yaml, guess_types, parse_yaml, read_text

FORMAT_VERSION = 1
MAX_FILES = 16
MAX_PROBLEMS = 50

_OUTPUT_PATH_KEYS = ("output_dir", "rollout.adapter_dir")
_COLUMN_KEYS = [name for name in KEYS if name.startswith("data.columns.")]
_SOURCE_KEYS = ["data.subset", "data.split", "data.eval_split", *_COLUMN_KEYS]
# Each of these says how long a run is, so setting one clears the other.
_RIVALS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}


def load_recipe(
    name_or_file: str | os.PathLike[str], overrides: Iterable[str] = (), *, defaults: Mapping[str, Any] | None = None
) -> Recipe:
    """Loads a shipped recipe by name, or a file, and applies `key=value` overrides.

    `defaults` gives values, by dotted key, for keys that neither a file nor an override sets. One UserError lists every
    mistake.
    """
    builder = _RecipeBuilder()
    path = None
    with builder.collect_errors():
        path = find_recipe(os.fspath(name_or_file))
        builder.add_file(path)
        name = re.sub(r"(\.ya?ml|\.json)?(\.gz)?$", "", path.name, flags=re.I)
        builder.values.setdefault("output_dir", absolute(f"runs/{name}"))
    builder.set_in_layer.clear()
    for override in overrides:
        with builder.collect_errors():
            builder.add_override(override)
    for key, value in (defaults or {}).items():
        builder.add_default(key, value)
    return builder.finish(str(path))


def recipe_from_values(values: Mapping[str, Any], overrides: Iterable[str]) -> Recipe:
    """Builds a recipe with no file, from `values` by dotted key, to which `key=value` overrides are applied."""
    builder = _RecipeBuilder()
    for key, value in values.items():
        builder.add_default(key, value)
    builder.set_in_layer.clear()
    for override in overrides:
        with builder.collect_errors():
            builder.add_override(override)
    return builder.finish("The settings")


def dump_recipe(recipe: Recipe) -> str:
    """Returns YAML with every key, from which `load_recipe` gives the same recipe in any working directory."""
    return format_yaml({"format_version": FORMAT_VERSION, **recipe.model_dump(mode="json")})


class _RecipeBuilder:
    """Collects values by dotted key, later ones replacing earlier ones, and the mistakes found on the way."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        # For each key, where it was set (for messages), and the folder that its relative paths start from.
        self.origins: dict[str, tuple[str, Path | None]] = {}
        self.problems: list[str] = []
        self.set_in_layer: set[str] = set()  # the keys that the present file, or the command line, has set

    @contextmanager
    def collect_errors(self, where: str = "") -> Iterator[None]:
        """Records a UserError from the block and carries on, so that all mistakes are reported together."""
        try:
            yield
        except UserError as error:
            if len(self.problems) > MAX_PROBLEMS:
                raise self._error() from None
            self.problems.append(f"{where}: {error}" if where else str(error))

    def add_file(self, path: Path, descendants: tuple[Path, ...] = ()) -> None:
        """Adds the file's parent, then the file. `descendants` are the files that led here through `extends`."""
        document = parse_yaml(read_text(path), str(path))
        if not isinstance(document, dict):
            raise UserError(f"{path}: a recipe is a YAML mapping, with lines such as 'extends: NAME' or 'task: sft'.")
        version = document.pop("format_version", str(FORMAT_VERSION))
        if version != str(FORMAT_VERSION):
            raise UserError(
                f"{path}: format_version is {version!r}, and this lora_bridge reads {FORMAT_VERSION}. Upgrade it."
            )
        if (parent := document.pop("extends", None)) is not None and guess_types(parent) is not None:
            with self.collect_errors(f"{path}, extends"):
                self._add_parent(parent, (*descendants, path))
            self.values.pop("output_dir", None)
        self.set_in_layer.clear()
        lines: dict[str, int] = {}
        for name, value, line in _flatten(document):
            where = f"{path}, line {line}"
            with self.collect_errors(where):
                if name in lines:
                    raise UserError(f"the key {name!r} is already on line {lines[name]}. Keep one of the two.")
                lines[name] = line
                self._set(name, value, where, path.parent)
            if len(self.problems) > MAX_PROBLEMS:
                return

    def add_override(self, override: str) -> None:
        """Adds one `key=value` from the command line. The value of a section may be a mapping of its keys."""
        name, equals, text = override.partition("=")
        name = name.strip()
        if not equals or not name:
            raise UserError(f"{override[:200]!r} is not an override. Write key=value, with no spaces: train.lr=1e-4.")
        where = f"override {name[:100]}"
        if len(text) > MAX_BYTES:
            raise UserError(f"{where}: a value may have at most {MAX_BYTES // 1024} KiB.")
        if name in ("extends", "format_version"):
            raise UserError(f"{where}: only a file can set this key. Choose the recipe with --recipe.")
        value: Any = Unquoted(text)
        if name == DATA_PATH:
            value = parse_data_path(text)
        elif name in KEYS:
            value = KEYS[name].parse_override(text)
        elif text.startswith(("{", "[", "'", '"')):
            value = parse_yaml(text, where)
        is_section = isinstance(value, dict) and (name in SECTIONS or _is_foreign_section(name, value))
        has_keys = is_section and not _empties_columns(name, value)
        for key, item, _ in _flatten(value, f"{name}.") if has_keys else [(name, value, 0)]:
            with self.collect_errors(where):
                if is_section or name not in SECTIONS:
                    self._set(key, item, where, None)
                else:
                    raise UserError(_describe_section(name))

    def add_default(self, name: str, value: Any) -> None:
        """Sets a key unless a file or an override has set it."""
        if name not in self.values:
            where = f"default {name}"
            with self.collect_errors(where):
                self._set(name, value, where, None)

    def finish(self, source: str) -> Recipe:
        """Resolves the input paths and returns the validated recipe, or raises with every mistake found."""
        for name in INPUT_PATH_KEYS:
            if isinstance(self.values.get(name), str):
                where, folder = self.origins[name]
                with self.collect_errors(where):
                    self.values[name] = resolve_input(self.values[name], folder)
        if isinstance(self.values.get(DATA_PATH), list):
            where, folder = self.origins[DATA_PATH]
            with self.collect_errors(where):
                for source in self.values[DATA_PATH]:
                    source |= {
                        key: resolve_input(source[key], folder) for key in ("path", "eval_path") if source.get(key)
                    }
        if not any(map(self.values.get, _RIVALS)):
            self._unset(_RIVALS)
        # After another mistake, a key may be missing only because it was mistyped or its file unreadable.
        if not self.problems:
            self.problems = [
                f"{source}: {name} is missing. Set it in the recipe, or add {name}=... to the command."
                for name, key in KEYS.items()
                if key.field.is_required() and name not in self.values
            ]
        if not self.problems:
            try:
                return Recipe.model_validate(_nest(self.values))
            except ValidationError as error:
                self.problems = [f"{source}: {e['msg'].removeprefix('Value error, ')}" for e in error.errors()]
        raise self._error()

    def _add_parent(self, name_or_file: Any, chain: tuple[Path, ...]) -> None:
        if not isinstance(name_or_file, str):
            raise UserError("name one shipped recipe or one file.")
        parent = find_recipe(str(name_or_file), chain[-1].parent)
        if any(parent.samefile(path) for path in chain):
            cycle = " -> ".join(map(str, (*chain, parent)))
            raise UserError(f"these recipes form a cycle: {cycle}. Remove one 'extends'.")
        if len(chain) >= MAX_FILES:
            raise UserError(f"a chain of recipes may have at most {MAX_FILES} files. Merge some.")
        self.add_file(parent, chain)

    def _set(self, name: str, value: Any, where: str, folder: Path | None) -> None:
        """Validates and stores one value. `where` is its origin for messages, and `folder` that of its file, if any."""
        if holds_secret(name, value):
            raise UserError(
                f"{name} seems to hold a credential, and recipes are printed and saved. "
                "Put it in the environment instead, such as in HF_TOKEN or WANDB_API_KEY."
            )
        if _empties_columns(name, value):
            self._unset(_COLUMN_KEYS)
            return
        if name in SECTIONS:
            raise UserError(_describe_section(name))
        if name in KEYS:
            key = KEYS[name]
            value = read_data_path(value) if name == DATA_PATH else key.read(value)
            if key.kinds == {dict} and value:
                value = self._current_entries(key) | value
        elif holder := mapping_that_holds(name):
            key = holder
            value = self._current_entries(key) | key.read({name.removeprefix(f"{key.name}."): value})
        else:
            raise UserError(describe_unknown(name))
        if name in _OUTPUT_PATH_KEYS and value is not None:
            if "\0" in value:
                raise UserError(f"{name} has a null character. Put single quotes around a value with backslashes.")
            value = absolute(value)
        if name in _RIVALS and value is not None:
            self._clear_rival(name)
        if name == DATA_PATH and value != self.values.get(name) and not is_shipped_folder(folder):
            # What a shipped recipe says of its own data is not true of the user's.
            self._unset([k for k in _SOURCE_KEYS if k in self.origins and is_shipped_folder(self.origins[k][1])])
        if key.name in CODE_KEYS and value is not None:
            value = resolve_code(value, folder)
        self.values[key.name] = value
        self.origins[key.name] = (where, folder)
        self.set_in_layer.add(key.name)

    def _clear_rival(self, name: str) -> None:
        rival = _RIVALS[name]
        if rival in self.set_in_layer and self.values[rival] is not None:
            raise UserError(f"{rival} and {name} both say how long to train. Remove one, or set it to null.")
        self.values[rival] = None

    def _unset(self, names: Iterable[str]) -> None:
        for name in names:
            self.values.pop(name, None)
            self.origins.pop(name, None)

    def _current_entries(self, key: RecipeKey) -> dict[str, Any]:
        current = self.values.get(key.name, key.field.default)
        # Where a key takes a name or weights by name, a name alone has weight 1.
        return {current: 1.0} if isinstance(current, str) else dict(current or {})

    def _error(self) -> UserError:
        lines = self.problems[:MAX_PROBLEMS] + ["... and more."] * (len(self.problems) > MAX_PROBLEMS)
        text = lines[0] if len(lines) == 1 else "\n  ".join(["The recipe has these mistakes:", *lines])
        return UserError(redact(text))


def _empties_columns(name: str, value: Any) -> bool:
    return name == "data.columns" and value == {}


def _is_foreign_section(name: str, value: dict[Any, Any]) -> bool:
    """Tells whether this is another trainer's section, such as `peft: {r: 8}`, whose keys are each worth an answer."""
    return name not in KEYS and not mapping_that_holds(name) and any(map(advice_for, value))


def _flatten(mapping: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any, int]]:
    """Yields the dotted name, the value and the line of each key in `mapping`, descending into sections."""
    for key, value in mapping.items():
        name = prefix + key
        is_section = name in SECTIONS and not _empties_columns(name, value)
        if isinstance(value, dict) and (is_section or _is_foreign_section(name, value)):
            yield from _flatten(value, f"{name}.")
        elif not (name in SECTIONS and isinstance(value, Unquoted) and value.is_null):
            yield name, value, key.line


def _nest(values: dict[str, Any]) -> dict[str, Any]:
    """Turns a dict with dotted keys back into nested dicts."""
    nested: dict[str, Any] = {}
    for name, value in values.items():
        *sections, leaf = name.split(".")
        mapping = nested
        for section in sections:
            mapping = mapping.setdefault(section, {})
        mapping[leaf] = value
    return nested


def _describe_section(name: str) -> str:
    inside = ", ".join(key for key in KEYS if key.startswith(f"{name}."))
    return f"{name} is a section, not a value. Set one of its keys: {inside}."
