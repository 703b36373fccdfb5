"""Converts chat messages from OpenAI's or ShareGPT's format to the form that chat templates read."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from lora_bridge.data.columns import with_plain_names
from lora_bridge.data.json_rows import parse_json_cell
from lora_bridge.data.rows import RowError, check_limits, plain_name

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass
class Conversation:
    """Holds messages in the form that chat templates read, and the tools that the assistant may call."""

    messages: list[Message]
    trained: list[bool]  # for each message, whether the loss covers it
    tools: list[Any] | None = None


def as_text(value: Any, field: str) -> str:
    """Converts a string, a number or a list of text parts to a string. `field` names the value in errors."""
    if isinstance(value, str):
        if not value.isascii():
            check_unicode(value, f"field {field!r}")
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | Decimal) and value == value:  # NaN is how pandas writes a missing value.
        return str(value)
    if isinstance(value, list):
        return "".join(_part_text(part, f"{field}[{index}]", len(value)) for index, part in enumerate(value))
    found = "missing" if value is None or isinstance(value, float) else f"a {type(value).__name__}"
    raise RowError(f"field {field!r} is {found}. Give it text.")


def check_unicode(text: str, subject: str) -> None:
    """Raises if `text` holds bytes that were not valid UTF-8, which the file reader lets through as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 15) : error.end + 15]
        raise RowError(f"{subject} is not valid UTF-8, near {near!r}. Save the file as UTF-8.") from None


def _part_text(part: Any, field: str, num_parts: int) -> str:
    if not isinstance(part, dict):
        if num_parts > 1:  # Alternative answers, or pieces of one?
            raise RowError(f"field {field!r} is one of several values. Give one text, or {{type, text}} parts.")
        return as_text(part, field)
    part = with_plain_names(part)
    kind = plain_name(str(part.get("type", "text")))
    if kind not in ("text", "input_text", "output_text"):
        raise RowError(f"field {field!r} is a part of type {kind!r}. Only text can be trained on.")
    return as_text(part.get("text"), f"{field}.text")


def as_structure(value: Any, field: str) -> Any:
    """Returns `value` as a list or dict, parsing it first if it was saved as JSON text."""
    if not isinstance(value, str):
        return value
    parsed = parse_json_cell(value, field) if value.strip() else None
    check_limits(parsed)
    return parsed


def as_objects(value: Any, field: str) -> list[dict[str, Any]]:
    """Returns `value` as a list of dicts. It may also be a single dict, or JSON text."""
    value = as_structure(value, field)
    objects = [value] if isinstance(value, dict) else value
    if not isinstance(objects, list) or not all(isinstance(item, dict) for item in objects):
        raise RowError(f"field {field!r} must be a list of objects, [{{...}}, ...].")
    return objects


def _tool_call(call: dict[str, Any], field: str) -> dict[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, dict):
        raise RowError(f"field '{field}.function' must be an object with a name and arguments.")
    # OpenAI's format has the arguments as JSON text, which templates would put in quotes a second time.
    arguments = as_structure(function.get("arguments"), f"{field}.arguments") or {}
    name = as_text(function.get("name"), f"{field}.name")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _message(raw: dict[str, Any], field: str) -> tuple[Message, bool]:
    """Returns one message in the templates' form, and whether the loss covers it."""
    message = {key: value for key, value in with_plain_names(raw).items() if value is not None}
    speaker = plain_name(as_text(message.pop("role", message.pop("from", None)), f"{field}.role"))
    if speaker not in _ROLES:
        raise RowError(f"field '{field}.role' is {speaker!r}. Use system, developer, user, assistant or tool.")
    content = message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", message.pop("function_call", None))
    if speaker == "function_call":
        content, calls = None, content
    if calls and (calls := as_objects(calls, f"{field}.tool_calls")):
        message["tool_calls"] = [_tool_call(call, f"{field}.tool_calls[{i}]") for i, call in enumerate(calls)]
    thoughts = [as_text(message.pop(key), f"{field}.{key}") for key in _REASONING_KEYS if key in message]
    if reasoning := next(filter(None, thoughts), None):
        message["reasoning_content"] = message["thinking"] = reasoning  # Qwen's name, and gpt-oss's.
    if content is None and (calls or reasoning):
        content = ""
    content = as_text(content, f"{field}.content")
    weight = message.pop("weight", 1)
    if weight not in (0, 1):
        raise RowError(f"field '{field}.weight' is {weight!r}. Use 1 to train on the message, or 0.")
    role = _ROLES[speaker]
    trained = role == "assistant" and weight == 1 and bool(content.strip() or calls or reasoning)
    return {"role": role, "content": content, **message}, trained


def as_conversation(value: Any, field: str) -> Conversation:
    """Converts the value of a column of messages to a `Conversation`."""
    raw_messages = as_objects(value, field)
    if not raw_messages:
        raise RowError(f"field {field!r} has no messages. Add some, or remove the row.")
    pairs = [_message(raw, f"{field}[{index}]") for index, raw in enumerate(raw_messages)]
    return Conversation([message for message, _ in pairs], [trained for _, trained in pairs])
