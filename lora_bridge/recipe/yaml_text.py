"""Reads and writes a recipe's YAML, with limits on its size, and leaves scalars as typed until a key's type is known.

PyYAML parses the text into nodes, and this module turns the nodes into values. PyYAML's own loaders cannot: `safe_load`
reads `1e-4` as text, `007` as 7 and `no` as false, and `BaseLoader` cannot tell `null` from `"null"`. Both keep the
last of two equal keys, forget line numbers, and put no limit on what aliases expand to.
"""

import gzip
import io
import json
import re
import zlib
from pathlib import Path
from typing import Any

import yaml

from lora_bridge.errors import UserError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 10_000

_UNQUOTED_TAG = "unquoted"
_CORE_TAG = "tag:yaml.org,2002:"
_CORE_TYPES = ("str", "int", "float", "bool", "null", "seq", "map")
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?([0-9]{1,40}(_[0-9]{1,40})*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class Unquoted(str):
    """Marks a scalar that was written without quotes. It may mean text, a number, a boolean or null."""

    @property
    def is_null(self) -> bool:
        return self in _NULLS


class Key(str):
    """A mapping's key that remembers its line, for error messages."""

    line: int


def guess_types(value: Any) -> Any:
    """Converts each unquoted scalar in `value` to what it looks like, for keys that have no declared type."""
    if isinstance(value, dict):
        return {str(key): guess_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [guess_types(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if value.is_null:
        return None
    if len(value) < 100 and _NUMBER.fullmatch(value):
        return float(value) if re.search("[.eE]", value) else int(value)
    return _BOOLEANS.get(value.lower(), str(value))


def read_text(path: Path) -> str:
    """Returns the text of a recipe file, which may be UTF-8, UTF-16 or UTF-32, and may be gzipped."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if raw.startswith(b"\x1f\x8b") and len(raw) <= MAX_BYTES:
            raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path}: a recipe may have at most {MAX_BYTES // 1024} KiB. Is this a data file?")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None


def parse_yaml(text: str, source: str) -> Any:
    """Parses one document into dicts with `Key`s, lists, strings and `Unquoted` scalars, or None if it is empty.

    `source` names the file or override in errors.
    """
    try:
        documents = [node for node in yaml.compose_all(text, _Composer) if node.value != ""]
        if len(documents) > 1:
            raise _yaml_error("a second YAML document starts here. Remove the '---' above it", documents[1].start_mark)
        return _ValueBuilder().build(documents[0], depth=0) if documents else None
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which might hold a secret.
        raise UserError(_error_message(error, text, source)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{source}, line {line}: remove the control character U+{error.character:04X}.") from None


def format_yaml(value: Any) -> str:
    """Returns `value` as YAML, with quotes around any text that would otherwise be read back as another type."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=MAX_BYTES)


def _yaml_error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _error_message(error: yaml.MarkedYAMLError, text: str, source: str) -> str:
    """Returns a message with the line of a YAML error and its likely fix."""
    where = f"{source}, line {error.problem_mark.line + 1}" if error.problem_mark else source
    problem = str(error.problem)
    if type(error) is yaml.MarkedYAMLError:
        return f"{where}: {problem}."
    if error.context and error.context_mark:
        problem += f" ({error.context}, from line {error.context_mark.line + 1})"
    if "'\\t'" in problem:
        fix = "Use spaces, not tabs."
    elif "'`'" in problem:
        fix = "Remove Markdown's ``` lines."
    elif space := re.search(r"(^|:) *\xa0", text, flags=re.M):
        line = text.count("\n", 0, space.end()) + 1
        fix = f"Line {line} has a no-break space: replace each with a plain space."
    elif "alias" in problem:
        fix = "Put quotes around a value that starts with '*'."
    elif "escape" in problem:
        fix = "Put single quotes around a value with backslashes."
    else:
        fix = "Check the indentation and the brackets, and put quotes around text that has ': ' in it."
    return f"{where}: not valid YAML: {problem}. {fix}"


def _check_limits(depth: int, num_values: int, mark: Any) -> None:
    if depth > MAX_DEPTH:
        raise _yaml_error(f"a recipe may be nested at most {MAX_DEPTH} deep, aliases included", mark)
    if num_values > MAX_VALUES:
        raise _yaml_error(f"a recipe may have at most {MAX_VALUES:,} keys and values, with its aliases expanded", mark)


class _Composer(yaml.BaseLoader):
    """Makes PyYAML tag unquoted scalars without guessing their type, and stop at the limits on depth and size."""

    depth = 0
    num_values = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return _UNQUOTED_TAG if kind is yaml.ScalarNode and implicit[0] else super().resolve(kind, value, implicit)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.num_values += 1
        _check_limits(self.depth, self.num_values, self.peek_event().start_mark)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _ValueBuilder:
    """Turns YAML nodes into values. It copies what each alias refers to, so it checks the limits a second time."""

    def __init__(self) -> None:
        self.num_values = 0
        self.num_characters = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        self.num_values += 1
        _check_limits(depth, self.num_values, node.start_mark)
        tag = node.tag.removeprefix(_CORE_TAG)
        if tag not in (_UNQUOTED_TAG, *_CORE_TYPES):
            raise _yaml_error(f"recipes do not use the tag {tag!r}. Write a plain value", node.start_mark)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        self.num_characters += len(node.value)
        if self.num_characters > MAX_BYTES:
            raise _yaml_error(f"a recipe may have at most {MAX_BYTES // 1024} KiB, aliases expanded", node.start_mark)
        return node.value if tag == "str" else Unquoted(node.value)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[Key, Any]:
        """Builds a dict, refusing duplicate keys and applying YAML's merge key `<<`."""
        mapping: dict[Key, Any] = {}
        merged: dict[Key, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise _yaml_error("a key must be text. Put quotes around a value with '{{' in it", key_node.start_mark)
            key = Key(self.build(key_node, depth))
            key.line = key_node.start_mark.line + 1
            value = self.build(value_node, depth)
            is_below = value_node.start_mark.line > key_node.start_mark.line
            if is_below and isinstance(value, Unquoted) and re.match(r"[\w.]+:\xa0", value_node.value):
                raise _yaml_error(
                    "a no-break space follows the colon. Replace it with a plain one", value_node.start_mark
                )
            if key == "<<" and key_node.tag == _UNQUOTED_TAG:
                for other in value if isinstance(value, list) else [value]:
                    if not isinstance(other, dict):
                        raise _yaml_error("'<<' takes a mapping, or a list of mappings", key_node.start_mark)
                    merged = other | merged
            elif key in mapping:
                first = next(other.line for other in mapping if other == key)
                raise _yaml_error(
                    f"the key {key!r} is already on line {first}. Keep one of the two", key_node.start_mark
                )
            else:
                mapping[key] = value
        return mapping | {key: value for key, value in merged.items() if key not in mapping}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    needs_quotes = not text.isprintable() or guess_types(Unquoted(text)) != text
    return dumper.represent_scalar(f"{_CORE_TAG}str", text, style='"' if needs_quotes else None)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, lambda dumper, items: dumper.represent_sequence(f"{_CORE_TAG}seq", items, True))
