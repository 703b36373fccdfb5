"""From a row to what it means: a conversation or a text to train on, or a prompt with its label."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from lora_bridge.data.columns import Layout, cell, find_layout, is_header, usual_completion, with_plain_names
from lora_bridge.data.messages import Conversation, as_conversation, as_objects, as_structure, as_text
from lora_bridge.data.rows import RowError, check_limits
from lora_bridge.data.sources import Source
from lora_bridge.recipe.schema import DataSection

Example = TypeVar("Example")

_MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|content|from)"\s*:', re.IGNORECASE)
_GSM8K_ANSWER = re.compile(r"(?:^|\s)#### *(\S.*)\Z")


class Question(NamedTuple):
    conversation: Conversation
    label: str | None
    fields: dict[str, Any]


def _holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_MESSAGES_AS_TEXT.match(value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and not {"role", "from"}.isdisjoint(with_plain_names(first))


def _turns(values: dict[str, Any], column: str, role: str) -> Conversation:
    value = cell(values, column)
    if _holds_messages(value):
        return as_conversation(value, column)
    text = as_text(value, column)
    return Conversation([{"role": role, "content": text}], [role == "assistant" and bool(text.strip())])


def _optional_text(values: dict[str, Any], column: str | None) -> str:
    value = values.get(column) if column else None
    text = "" if value is None or value != value else as_text(value, str(column))
    return text if text.strip() else ""


def _history(values: dict[str, Any]) -> list[dict[str, Any]]:
    """Alpaca's earlier turns."""
    pairs = as_structure(values.get("history"), "history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RowError("field 'history' must be a list of [instruction, response] pairs.")
    return [
        {"role": role, "content": as_text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _conversation(values: dict[str, Any], layout: Layout, section: DataSection) -> Conversation:
    if layout.prompt:
        messages = _turns(values, layout.prompt, "user").messages
        is_object = layout.context and isinstance(values[layout.context], dict)
        if not is_object and (context := _optional_text(values, layout.context)):
            messages[-1]["content"] = "\n\n".join(filter(None, [messages[-1]["content"], context]))
        if len(messages) == 1 and not messages[0]["content"].strip():
            raise RowError(f"field {layout.prompt!r} is empty. Fill it, or remove the row.")
        if layout.prompt == "instruction":
            messages = _history(values) + messages
        answer = _turns(values, layout.completion, "assistant") if layout.completion else Conversation([], [])
        conversation = Conversation(messages + answer.messages, [False] * len(messages) + answer.trained)
    else:
        assert layout.messages
        conversation = as_conversation(cell(values, layout.messages), layout.messages)
    system = _optional_text(values, "system") or _optional_text(values, "system_prompt") or section.system_prompt
    if system and not any(message["role"] in ("system", "developer") for message in conversation.messages):
        conversation.messages.insert(0, {"role": "system", "content": system})
        conversation.trained.insert(0, False)
    if tools := as_structure(values.get("tools"), "tools"):
        conversation.tools = [
            tool if "function" in tool else {"type": "function", "function": tool}
            for tool in as_objects(tools, "tools")
        ]
    return conversation


def _sft_example(values: dict[str, Any], layout: Layout, section: DataSection) -> Conversation | str:
    if layout.text:
        return as_text(cell(values, layout.text), layout.text)
    conversation = _conversation(values, layout, section)
    if layout.messages:
        _add_answer(conversation, values, layout)
    return conversation


def _add_answer(conversation: Conversation, values: dict[str, Any], layout: Layout) -> None:
    """A conversation that waits for an answer takes it from the row's completion, if there is one."""
    if conversation.messages[-1]["role"] == "assistant":
        if layout.completion:
            raise RowError(f"field {layout.messages!r} already ends with an answer. Unset data.columns.completion.")
        return
    filled = [name for name, value in values.items() if value is not None and name != layout.messages]
    if column := layout.completion or usual_completion(filled):
        answer = _turns(values, column, "assistant")
        conversation.messages.extend(answer.messages)
        conversation.trained.extend(answer.trained)


def _label(value: Any, field: str) -> str | None:
    if isinstance(value, list) and _holds_messages(value):
        value = as_conversation(value, field).messages[-1]["content"]
    elif isinstance(value, list) and len(value) == 1 and not isinstance(value[0], list | dict):
        value = value[0]
    if value is None or value != value:
        return None
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    text = as_text(value, field).strip()
    final = _GSM8K_ANSWER.search(text.rpartition("\n")[2])
    return (final.group(1) if final else text) or None


def _question(values: dict[str, Any], layout: Layout, section: DataSection) -> Question:
    conversation = _conversation(values, layout, section)
    label = None
    if conversation.messages[-1]["role"] == "assistant":
        conversation.trained.pop()
        label = _label(conversation.messages.pop()["content"], "content")
    asked = [message["content"] for message in conversation.messages if message["role"] == "user"]
    if not asked:
        raise RowError(f"field {layout.messages or layout.prompt!r} has no user message. Add one.")
    if layout.label:
        value = cell(values, layout.label)
        if layout.label == "reward_model":
            value = cell({"reward_model": as_structure(value, "reward_model")}, "reward_model.ground_truth")
        label = _label(value, layout.label)
        if label is None and layout.label != "reward_model":  # verl leaves it out where a model gives the reward.
            raise RowError(f"field {layout.label!r} is empty. Give the label, or remove the row.")
    fields = {name: value for name, value in values.items() if name not in (layout.messages, layout.prompt)}
    return Question(conversation, label, {**fields, "prompt": asked[-1]})


def _check_nothing_lacks(row: tuple[str, Layout], other_row: tuple[str, Layout]) -> None:
    """Shapes may be mixed in a file, but a row that has lost a field must not pass for another shape."""
    (where, layout), (elsewhere, other) = row, other_row
    lacking = None
    if layout.prompt and layout.prompt == other.context:
        lacking = other.prompt
    elif layout.prompt and not layout.label:
        lacking = other.label
    if lacking:
        raise RowError(f"field {lacking!r} is missing, which {elsewhere} has. Add it, or remove the row.").at(where)


def _read(
    source: Source, section: DataSection, for_sft: bool, parse: Callable[[dict[str, Any], Layout, DataSection], Example]
) -> Iterator[tuple[str, Example]]:
    first: tuple[str, Layout] | None = None
    for where, raw in source.rows(partial(is_header, columns=section.columns, for_sft=for_sft)):
        try:
            check_limits(raw)
            values = with_plain_names(raw)
            layout = find_layout(tuple(values), section.columns, for_sft)
            example = parse(values, layout, section)
        except RowError as error:
            raise error.at(where) from None
        first = first or (where, layout)
        if layout is not first[1]:
            _check_nothing_lacks((where, layout), first)
            _check_nothing_lacks(first, (where, layout))
        yield where, example


def read_sft_examples(source: Source, section: DataSection) -> Iterator[tuple[str, Conversation | str]]:
    """Each row's place, and its conversation or plain text."""
    return _read(source, section, True, _sft_example)


def read_questions(source: Source, section: DataSection) -> Iterator[tuple[str, Question]]:
    return _read(source, section, False, _question)
