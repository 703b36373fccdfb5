"""Reads the prompts that `generate` answers. They are rows as GRPO takes them, or bare texts, and need no label."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lora_bridge.data.columns import LABELS, PROMPT_COLUMNS, ColumnRoles, find_prompt_columns
from lora_bridge.data.examples import Question, parse_question
from lora_bridge.data.prompts import PromptRows
from lora_bridge.data.rows import Row, RowError
from lora_bridge.data.sources import FileSource
from lora_bridge.data.table_rows import HeaderTest
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import ColumnsSection, DataSection

_STARTS_WITH_STRING = re.compile(r'\s*(\[\s*)?"')


class _UnlabelledRows(PromptRows):
    def find_columns(self, names: tuple[str, ...], columns: ColumnsSection) -> ColumnRoles:
        has_prompt = columns.prompt or columns.messages or any(name in (*PROMPT_COLUMNS, "input") for name in names)
        if "text" in names and not has_prompt:
            return ColumnRoles(prompt="text")
        return replace(find_prompt_columns(names, columns), label=None)

    def parse(self, values: dict[str, Any], roles: ColumnRoles, section: DataSection) -> Question:
        kept = {name: value for name, value in values.items() if name not in LABELS or name == roles.prompt}
        if roles.prompt == "text" and isinstance(kept["text"], str):  # Spaces around a line are not seen, nor meant.
            kept["text"] = kept["text"].strip()
        return parse_question(kept, roles, section)


@dataclass
class _PromptFile(FileSource):
    """A data file, or JSON that holds bare strings: an array of them, or one on each line."""

    def rows(self, is_header: HeaderTest) -> Iterator[Row]:
        text = self._json_of_strings()
        if text is None:
            yield from super().rows(is_header)
            return
        try:
            is_array = text.lstrip().startswith("[")
            items = json.loads(text) if is_array else [json.loads(line) for line in text.split("\n") if line.strip()]
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self} is not valid JSON ({error}). Fix it.") from None
        for number, item in enumerate(items, start=1):
            yield Row(f"{self}, row {number}", item if isinstance(item, dict) else {"prompt": item})

    def _json_of_strings(self) -> str | None:
        if self.path.suffix.lower() not in (".json", ".jsonl"):
            return None
        try:
            content = self.path.read_bytes()
            text = content.decode(json.detect_encoding(content))
        except (OSError, UnicodeError):  # The usual reader names the fault.
            return None
        return text if _STARTS_WITH_STRING.match(text) else None


_ROWS = _UnlabelledRows()


def read_questions(path: Path, section: DataSection) -> list[tuple[str, Question]]:
    """Returns each row's location and its conversation, which has the system prompt and lacks any closing answer."""
    if not path.is_file():
        raise UserError(
            f"There is no file {path}. Give JSONL, JSON, CSV, Parquet, or a .txt file of one prompt a line."
        )
    questions = [(where, question) for where, question, _ in _ROWS.read(_PromptFile(path), section)]
    if not questions:
        raise UserError(f"{path} has no prompts. Add some.")
    return questions


def question_of(messages: list[dict[str, str]], section: DataSection) -> Question:
    """Returns the conversation for `messages`, which end with the user's."""
    try:
        return _ROWS.parse({"messages": messages}, ColumnRoles(messages="messages"), section)
    except RowError as error:
        raise error.at("The message") from None
