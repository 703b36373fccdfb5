"""Interprets a row's columns as a conversation or text to train on, or as a prompt with its label."""

import json
import re
from typing import Any, NamedTuple

from lora_bridge.data.columns import ColumnRoles, cell, usual_completion, with_plain_names
from lora_bridge.data.messages import Conversation, as_conversation, as_objects, as_structure, as_text
from lora_bridge.data.rows import RowError
from lora_bridge.recipe.schema import DataSection

_MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|content|from)"\s*:', re.IGNORECASE)
_GSM8K_ANSWER = re.compile(r"(?:^|\s)#### *(\S.*)\Z")


class Question(NamedTuple):
    """Holds a conversation that awaits an answer, with the label and the other columns that a reward may read."""

    conversation: Conversation
    label: str | None
    fields: dict[str, Any]


def _holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_MESSAGES_AS_TEXT.match(value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and not {"role", "from"}.isdisjoint(with_plain_names(first))


def _column_as_turns(values: dict[str, Any], column: str, role: str) -> Conversation:
    """Reads a column that holds either a list of messages or the text of one message from `role`."""
    value = cell(values, column)
    if _holds_messages(value):
        return as_conversation(value, column)
    text = as_text(value, column)
    return Conversation([{"role": role, "content": text}], [role == "assistant" and bool(text.strip())])


def _optional_text(values: dict[str, Any], column: str | None) -> str:
    value = values.get(column) if column else None
    text = "" if value is None or value != value else as_text(value, str(column))
    return text if text.strip() else ""


def _alpaca_history(values: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the earlier turns in an Alpaca row's `history` column as messages."""
    pairs = as_structure(values.get("history"), "history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RowError("field 'history' must be a list of [instruction, response] pairs.")
    return [
        {"role": role, "content": as_text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _build_conversation(values: dict[str, Any], roles: ColumnRoles, section: DataSection) -> Conversation:
    """Assembles a row's messages, or its prompt and completion, with any system prompt and tools."""
    if roles.prompt:
        messages = _column_as_turns(values, roles.prompt, "user").messages
        is_object = roles.context and isinstance(values[roles.context], dict)
        if not is_object and (context := _optional_text(values, roles.context)):
            messages[-1]["content"] = "\n\n".join(filter(None, [messages[-1]["content"], context]))
        if len(messages) == 1 and not messages[0]["content"].strip():
            raise RowError(f"field {roles.prompt!r} is empty. Fill it, or remove the row.")
        if roles.prompt == "instruction":
            messages = _alpaca_history(values) + messages
        answer = _column_as_turns(values, roles.completion, "assistant") if roles.completion else Conversation([], [])
        conversation = Conversation(messages + answer.messages, [False] * len(messages) + answer.trained)
    else:
        assert roles.messages
        conversation = as_conversation(cell(values, roles.messages), roles.messages)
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


def parse_sft_example(values: dict[str, Any], roles: ColumnRoles, section: DataSection) -> Conversation | str:
    """Returns the conversation or the plain text that a row gives to train on."""
    if roles.text:
        return as_text(cell(values, roles.text), roles.text)
    conversation = _build_conversation(values, roles, section)
    if roles.messages:
        _add_answer(conversation, values, roles)
    return conversation


def _add_answer(conversation: Conversation, values: dict[str, Any], roles: ColumnRoles) -> None:
    """Appends the row's completion, if it has one, to a conversation that does not end with the assistant."""
    if conversation.messages[-1]["role"] == "assistant":
        if roles.completion:
            raise RowError(f"field {roles.messages!r} already ends with an answer. Unset data.columns.completion.")
        return
    filled = [name for name, value in values.items() if value is not None and name != roles.messages]
    if column := roles.completion or usual_completion(filled):
        answer = _column_as_turns(values, column, "assistant")
        conversation.messages.extend(answer.messages)
        conversation.trained.extend(answer.trained)


def _as_label(value: Any, field: str) -> str | None:
    """Converts a column's value to the text that rewards compare with, or to None if it is empty."""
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


def parse_question(values: dict[str, Any], roles: ColumnRoles, section: DataSection) -> Question:
    """Returns a row's prompt and label. A closing assistant message is removed, and is the label if no column is."""
    conversation = _build_conversation(values, roles, section)
    label = None
    if conversation.messages[-1]["role"] == "assistant":
        conversation.trained.pop()
        label = _as_label(conversation.messages.pop()["content"], "content")
    asked = [message["content"] for message in conversation.messages if message["role"] == "user"]
    if not asked:
        raise RowError(f"field {roles.messages or roles.prompt!r} has no user message. Add one.")
    if roles.label:
        value = cell(values, roles.label)
        if roles.label == "reward_model":
            value = cell({"reward_model": as_structure(value, "reward_model")}, "reward_model.ground_truth")
        label = _as_label(value, roles.label)
        if label is None and roles.label != "reward_model":  # verl leaves it out where a model gives the reward.
            raise RowError(f"field {roles.label!r} is empty. Give the label, or remove the row.")
    fields = {name: value for name, value in values.items() if name not in (roles.messages, roles.prompt)}
    return Question(conversation, label, {**fields, "prompt": asked[-1]})
