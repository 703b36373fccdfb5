"""Converts chat messages from OpenAI's or ShareGPT's format to the form that chat templates read."""

import re
from dataclasses import dataclass, field
from typing import Any

from lora_bridge.data.cells import as_flag, as_objects, as_text, as_text_or_json, holds_parts, is_filled
from lora_bridge.data.columns import with_plain_names
from lora_bridge.data.rows import RowError, plain_name
from lora_bridge.data.tools import as_tool_call

Message = dict[str, Any]

INSTRUCTION_ROLES = ("system", "developer")
_CALLERS = ("function_call", "tool_call")  # The content of such a message is its call.
ROLES = {
    **{role: role for role in (*INSTRUCTION_ROLES, "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The keys that say whether a turn is learnt, each with the value that says it is.
_LOSS_FLAGS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_mask", "step_loss_mask", "train", "training"), True),
    "masked": False,
}
_JSON_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content|from)"\s*:', re.IGNORECASE)
_SPELT_MESSAGES = re.compile(
    rf"""\s*\[\s*\{{.*?["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE | re.DOTALL
)
_PYTHON_MESSAGES = re.compile(r"\s*\[\s*\{\s*'(role|content|from|value|name)'\s*:", re.IGNORECASE)
_PYTHON_CONTENT_KEY = re.compile(r"'(content|value|tool_calls|function_call)'\s*:", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d*\.?\d+(e[-+]?\d+)?", re.IGNORECASE)


@dataclass
class Conversation:
    """Holds messages in the form that chat templates read, and the tools that the assistant may call."""

    messages: list[Message]
    trained: list[bool]  # for each message, whether the loss covers it
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, over `data.template_args`
    unused_keys: list[str] = field(default_factory=list)  # of the row's messages, that no template gets to see
    guesses: list[str] = field(default_factory=list)  # made in reading the row; each completes "3 rows ..."

    def insert(self, index: int, other: "Conversation", *, trained: bool = True) -> None:
        """Inserts the messages of `other` before `index`. They keep their loss flags only if `trained` is set."""
        self.messages[index:index] = other.messages
        self.trained[index:index] = other.trained if trained else [False] * len(other.trained)
        self.unused_keys += other.unused_keys
        self.guesses += other.guesses

    def num_instructions(self) -> int:
        """Returns the number of system and developer messages with which the conversation starts."""
        others = (index for index, message in enumerate(self.messages) if message["role"] not in INSTRUCTION_ROLES)
        return next(others, len(self.messages))


def holds_messages(value: Any) -> bool:
    """Tells whether a cell is meant as messages, and not as the text of one."""
    if isinstance(value, str):
        is_python = _PYTHON_MESSAGES.match(value) and _PYTHON_CONTENT_KEY.search(value) and spells_messages(value)
        return bool(is_python or _JSON_MESSAGES.match(value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and not {"role", "from"}.isdisjoint(with_plain_names(first))


def spells_messages(text: str) -> bool:
    """Tells whether `text` looks like a list of chat messages, written as JSON or as Python prints it."""
    return bool(_SPELT_MESSAGES.match(text))


def _take(message: Message, key: str, other_key: str) -> Any:
    """Removes and returns the value of `key`, or else of `other_key`. If both hold something, the other one stays."""
    if key not in message:
        return message.pop(other_key, None)
    if other_key in message and not is_filled(message[key]):
        del message[key]
        return message.pop(other_key)
    return message.pop(key)


def _take_reasoning(message: Message, field: str, unused_keys: list[str]) -> str:
    thoughts = {key: as_text(message.pop(key), f"{field}.{key}") for key in _REASONING_KEYS if key in message}
    reasoning = next(filter(None, thoughts.values()), "")
    unused_keys += [key for key, thought in thoughts.items() if thought and thought != reasoning]
    return reasoning


def _take_loss_flags(message: Message, role: str, field: str, unused_keys: list[str]) -> bool:
    """Removes a message's loss flags, and returns whether all of them let it be learnt."""
    allowed = True
    for key in [key for key in message if key in _LOSS_FLAGS]:
        value = message.pop(key)
        flag = as_flag(value)
        if flag is None and key == "loss" and _NUMBER.fullmatch(str(value)):  # Some model's loss on the message.
            unused_keys.append(key)
        elif flag is None and is_filled(value):
            learnt = int(_LOSS_FLAGS[key])
            raise RowError(
                f"field '{field}.{key}' is {value!r}. Use {learnt} to train on the message, or {1 - learnt}."
            )
        if flag == _LOSS_FLAGS[key] and role != "assistant":  # Only the assistant's turns can be learnt.
            unused_keys.append(key)
        allowed &= flag in (None, _LOSS_FLAGS[key])
    return allowed


def _content_text(content: Any, role: str, field: str, unused_keys: list[str]) -> str:
    text = as_text_or_json(content, field) if role == "tool" else as_text(content, field)
    if isinstance(content, list) and (role != "tool" or holds_parts(content)):
        for part in (with_plain_names(part) for part in content if isinstance(part, dict)):
            unused_keys += [f"content.{key}" for key in part if key not in ("type", "text") and is_filled(part[key])]
    return text


def _message(raw: dict[str, Any], field: str, unused_keys: list[str]) -> tuple[Message, bool]:
    """Returns one message in the templates' form, and whether the loss covers it."""
    message = {key: value for key, value in with_plain_names(raw).items() if value is not None}
    speaker = plain_name(as_text(_take(message, "role", "from"), f"{field}.role"))
    if speaker not in ROLES:
        raise RowError(f"field '{field}.role' is {speaker!r}. Use system, developer, user, assistant or tool.")
    role = ROLES[speaker]
    content = _take(message, "content", "value")
    calls = _take(message, "tool_calls", "function_call")
    if speaker in _CALLERS and not calls:
        calls = content
        content = None
    allowed = _take_loss_flags(message, role, field, unused_keys) if message else True
    reasoning = _take_reasoning(message, field, unused_keys) if message else ""
    if calls and (calls := as_objects(calls, f"{field}.tool_calls")):
        message["tool_calls"] = [
            as_tool_call(call, f"{field}.tool_calls[{index}]", unused_keys) for index, call in enumerate(calls)
        ]
    if reasoning:
        message["reasoning_content"] = message["thinking"] = reasoning  # Qwen's name, and gpt-oss's.
    if content is None and (calls or reasoning):
        content = ""
    content = _content_text(content, role, f"{field}.content", unused_keys)
    trained = role == "assistant" and allowed and bool(content.strip() or calls or reasoning)
    return {"role": role, "content": content, **message}, trained


def as_conversation(value: Any, field: str) -> Conversation:
    """Converts the value of a column of messages to a `Conversation`."""
    raw_messages = as_objects(value, field)
    if not raw_messages:
        raise RowError(f"field {field!r} has no messages. Add some, or remove the row.")
    unused_keys: list[str] = []
    pairs = [_message(raw, f"{field}[{index}]", unused_keys) for index, raw in enumerate(raw_messages)]
    return Conversation([message for message, _ in pairs], [trained for _, trained in pairs], unused_keys=unused_keys)
