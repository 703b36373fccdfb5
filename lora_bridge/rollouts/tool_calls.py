"""Reads the tool calls in a model's turn, in each of the formats that chat templates teach. No torch."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_UNKNOWN_NAME = "unknown"


@dataclass(frozen=True)
class ToolCall:
    """One call, or the `error` that kept it from being read. With `is_text`, every argument is still a string."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    is_text: bool = False
    error: str | None = None

    def as_message_part(self) -> dict[str, Any]:
        """Returns the call as an entry of a message's `tool_calls`."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


# Takes the text of a turn, with its special tokens but for the last.
CallReader = Callable[[str], list[ToolCall]]


def _harmony(text: str) -> list[ToolCall]:
    """Reads gpt-oss's format: a last message whose header names a recipient, as in `to=functions.add`."""
    header, found, body = re.split(r"<\|start\|>|<\|end\|>", text)[-1].partition("<|message|>")
    recipient = re.search(r"\bto=(?:functions\.)?([^\s<]+)", header)
    return [_with_json_arguments(recipient[1], body.strip() or "{}")] if found and recipient else []


def _json_in_tags(text: str) -> list[ToolCall]:
    """Reads the format of Qwen2.5 and Qwen3: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""
    return [_from_json(body) for body in _TAGGED.findall(_after_thinking(text))]


def _xml_in_tags(text: str) -> list[ToolCall]:
    """Reads the format of Qwen3.5 and Qwen3-Coder: `<function=add><parameter=a>1</parameter></function>` in tags."""
    parameter = r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"
    return [_from_markup(body, r"\s*<function=([^>]+)>", parameter) for body in _TAGGED.findall(_after_thinking(text))]


def _pairs_in_tags(text: str) -> list[ToolCall]:
    """Reads GLM's format: `add<arg_key>a</arg_key><arg_value>1</arg_value>` in tags."""
    pair = r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"
    return [_from_markup(body, r"\s*([\w.-]+)", pair) for body in _TAGGED.findall(_after_thinking(text))]


def _bare_json(text: str) -> list[ToolCall]:
    """Reads Llama 3's format: a turn that is nothing but `{"name": ..., "parameters": ...}`."""
    body = re.split(r"<\|python_tag\|>|<\|end_header_id\|>", text)[-1].strip()
    return [_from_json(body)] if re.match(r'\{\s*"(name|type)"', body) and '"parameters"' in body else []


CALL_READERS: tuple[CallReader, ...] = (_harmony, _json_in_tags, _xml_in_tags, _pairs_in_tags, _bare_json)


def _after_thinking(text: str) -> str:
    """Leaves out reasoning, where a model may well write down a call that it does not make."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def _from_json(body: str) -> ToolCall:
    try:
        call = json.loads(body)
    except (ValueError, RecursionError) as error:
        return ToolCall(_UNKNOWN_NAME, error=f"the call is not valid JSON: {error}")
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return ToolCall(_UNKNOWN_NAME, error='the call must be an object with a "name"')
    return _with_json_arguments(call["name"], call.get("arguments", call.get("parameters", {})))


def _with_json_arguments(name: str, arguments: Any) -> ToolCall:
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        return ToolCall(name, error=f"the arguments are not valid JSON: {error}")
    if not isinstance(arguments, dict):
        return ToolCall(name, error="the arguments must be a JSON object")
    return ToolCall(name, arguments)


def _from_markup(body: str, name_pattern: str, argument_pattern: str) -> ToolCall:
    if not (name := re.match(name_pattern, body)):
        return ToolCall(_UNKNOWN_NAME, error="the call names no function")
    return ToolCall(name[1], dict(re.findall(argument_pattern, body, re.DOTALL)), is_text=True)
