"""Reads the value of `data.path`: one source, or a list of sources that may each have settings of their own."""

import glob
import os
import re
from difflib import get_close_matches
from typing import Any

from lora_bridge.errors import UserError
from lora_bridge.recipe.keys import KEYS, keys_of
from lora_bridge.recipe.schema import SourceSection
from lora_bridge.recipe.yaml_text import Unquoted, guess_types, parse_yaml

DATA_PATH = "data.path"
_MAX_SOURCES = 1000
_SOURCE_KEYS = {key.name: key for key in keys_of(SourceSection)}
# What Axolotl, torchtune and `datasets` call a source's keys.
_OTHER_NAMES = {"source": "path", "data_files": "path", "dataset": "path", "config": "subset", "repeat": "weight"}
_EXAMPLE = "[a.jsonl, {path: b.csv, weight: 2}]"


def parse_data_path(text: str) -> Any:
    """Parses the text after `data.path=`. Commas and brackets make a list, unless the text names files as it is."""
    path = os.path.expanduser(text)
    if "\0" in text or os.path.lexists(path):
        return Unquoted(text)
    text = text.strip()
    is_bracketed = text.startswith("[") and text.endswith("]")
    if text.startswith("{") or (is_bracketed and re.search("[{'\"]", text)):
        # YAML would take the wildcard that starts an item for an alias.
        return parse_yaml(
            re.sub(r"(?<=[\[,:])( *)(\*[^,{}\]'\"]*)(?=[,}\]])", r"\1'\2'", text), f"override {DATA_PATH}"
        )
    if is_bracketed or ("," in text and not any(glob.iglob(path, recursive=True))):
        items = (text[1:-1] if is_bracketed else text).split(",")
        return [item.strip() for item in items if item.strip()]
    return Unquoted(text)


def read_data_path(value: Any) -> str | list[dict[str, Any]]:
    """Returns one path, or each source's keys, validated. Raises a UserError that says which source is wrong."""
    if not isinstance(value, list | dict):
        return _read_key("path", value, prefix="data.")
    entries = value if isinstance(value, list) else [value]
    if not 0 < len(entries) <= _MAX_SOURCES:
        raise UserError(f"{DATA_PATH} lists {len(entries):,} sources. Give 1 to {_MAX_SOURCES:,}, as in {_EXAMPLE}.")
    sources = []
    for number, entry in enumerate(entries, start=1):
        try:
            sources.append(_read_source(entry if isinstance(entry, dict) else {"path": entry}))
        except UserError as error:
            raise UserError(f"{DATA_PATH}, source {number}: {error}") from None
    return sources


def _read_source(entry: dict[str, Any]) -> dict[str, Any]:
    source: dict[str, Any] = {}
    for name, value in entry.items():
        if name == "columns" and isinstance(value, dict):
            own = {str(role): _read_key(f"columns.{role}", column) for role, column in value.items()}
            source[name] = source.get(name, {}) | own
        elif name.startswith("columns."):
            source.setdefault("columns", {})[name.removeprefix("columns.")] = _read_key(name, value)
        elif name != "columns" or guess_types(value) is not None:
            source[str(name)] = _read_key(name, value)
    if "path" not in source:
        raise UserError(f"it has no path. Write it as in {_EXAMPLE}.")
    return source


def _read_key(name: str, value: Any, prefix: str = "") -> Any:
    if name not in _SOURCE_KEYS:
        raise UserError(_describe_unknown(name[:100]))
    try:
        return _SOURCE_KEYS[name].read(value)
    except UserError as error:
        raise UserError(f"{prefix}{error}") from None


def _describe_unknown(name: str) -> str:
    if ":" in name:
        return f"{name!r} needs a space after its colon, as in {_EXAMPLE}."
    if f"data.{name}" in KEYS:
        return f"{name} is the same for all sources. Set data.{name}."
    near = [_OTHER_NAMES[name]] if name in _OTHER_NAMES else get_close_matches(name.lower(), _SOURCE_KEYS, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return f"unknown key {name!r}.{hint} A source has the keys {', '.join(_SOURCE_KEYS)}."
