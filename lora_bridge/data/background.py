"""Adds a row's `history`, `input` and `context` columns to its conversation.

A column is read with `[]` only once it is certain to be used, so that any other is named in the summary.
"""

from typing import Any

from lora_bridge.data.cells import as_structure, as_text_or_json, holds_parts, is_filled
from lora_bridge.data.columns import ColumnRoles, exchange_keys, with_plain_names
from lora_bridge.data.messages import ROLES, Conversation, as_conversation, holds_messages
from lora_bridge.data.rows import RowError


def add_context(conversation: Conversation, values: dict[str, Any], roles: ColumnRoles, *, has_reward: bool) -> None:
    """Appends each context column to the prompt, or to a conversation's first question, after a blank line.

    If the task has a reward, objects are left to it, since they may hold tests or the answer.
    """
    for column in roles.context:
        value = values.get(column)
        if not is_filled(value) or (isinstance(value, dict) and (has_reward or column == "input")):
            continue
        if not isinstance(value, str) and holds_messages(value):
            _add_earlier_turns(conversation, values, column, as_conversation(value, column))
            continue
        has_object = any(isinstance(passage, dict) for passage in _passages(value))
        if has_object and has_reward:
            continue
        text = _context_text(value, column)
        messages = conversation.messages
        # Data sets often keep the columns that their finished prompts were made from.
        may_be_repeat = roles.messages or column != roles.context[0]
        if not text.strip() or (may_be_repeat and any(text.strip() in message["content"] for message in messages)):
            continue
        target = messages[-1] if roles.prompt else next((m for m in messages if m["role"] == "user"), None)
        if target is not None:
            target["content"] = "\n\n".join(filter(None, [target["content"], _context_text(values[column], column)]))
            if has_object:
                conversation.guesses.append(f"have an object in {column!r} that is added to the prompt as JSON")


def _passages(context: Any) -> list[Any]:
    return context if isinstance(context, list) and not holds_parts(context) else [context]


def _context_text(value: Any, column: str) -> str:
    """Returns a context as text: a list's passages with blank lines between them, and an object as JSON."""
    return "\n\n".join(as_text_or_json(passage, column) for passage in _passages(value) if is_filled(passage))


def add_history(conversation: Conversation, values: dict[str, Any], roles: ColumnRoles) -> None:
    """Puts the turns in a row's `history` column before its own. They are not supervised."""
    if not is_filled(values.get("history")) or "history" in (roles.messages, roles.prompt, roles.completion):
        return
    try:
        history = as_structure(values.get("history"), "history") or []
        messages = _history_messages(history)
        earlier = as_conversation(messages, "history") if messages else Conversation([], [])
    except RowError:
        if roles.prompt == "instruction":
            raise
        return  # Outside Alpaca's format the column may be about something else, such as a patient.
    if messages and isinstance(history, list) and isinstance(history[0], str):
        earlier.guesses.append("have a list of texts in 'history' that is read as turns of the user and the assistant")
    _add_earlier_turns(conversation, values, "history", earlier)


def _add_earlier_turns(conversation: Conversation, values: dict[str, Any], column: str, earlier: Conversation) -> None:
    start = conversation.num_instructions()
    is_repeat = earlier.messages and earlier.messages in (
        conversation.messages[first : first + len(earlier.messages)] for first in (0, start)
    )
    if not is_repeat and values[column]:
        conversation.insert(start, earlier, trained=False)


def _history_messages(history: Any) -> list[Any]:
    """Returns as messages a history that is messages, pairs of texts, objects of two texts, or texts in turn."""
    if holds_messages(history):
        return history
    if isinstance(history, list):
        if all(isinstance(text, str) for text in history):
            history = [history[start : start + 2] for start in range(0, len(history), 2)]
        pairs: list[Any] = [_as_pair(with_plain_names(item)) if isinstance(item, dict) else item for item in history]
        if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            roles = ("user", "assistant")
            return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    raise RowError("field 'history' must be a list of [instruction, response] pairs, or of messages.")


def _as_pair(exchange: dict[str, Any]) -> list[Any] | None:
    by_role = {ROLES.get(key): key for key in exchange}
    question, answer = exchange_keys(exchange)
    keys = [by_role.get("user", question), by_role.get("assistant", answer)]
    return [exchange[key] for key in keys if key] if len(exchange) == 2 else None
