"""Finds out which forms of message a chat template takes, by rendering small trial conversations with it."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from lora_bridge.data.messages import Message
from lora_bridge.data.rows import RowError
from lora_bridge.data.tools import SpeltArguments

# Takes messages, whether to add the generation prompt, and tools.
Render = Callable[[list[Message], bool, list[Any] | None], str]

_QUESTION = {"role": "user", "content": "TrialQuestion"}


def trial_tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "Any."}}, "required": ["x"]}
    return {"type": "function", "function": {"name": name, "description": "A trial.", "parameters": parameters}}


_TOOLS = [trial_tool("trial_tool_1"), trial_tool("trial_tool_2")]


def _calls(*numbers: int) -> Message:
    functions = {n: {"name": f"trial_tool_{n}", "arguments": {"x": f"TrialValue{n}"}} for n in numbers}
    calls = [{"id": f"call0000{n}", "type": "function", "function": function} for n, function in functions.items()]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(number: int, content: str) -> Message:
    return {"role": "tool", "content": content, "name": f"trial_tool_{number}", "tool_call_id": f"call0000{number}"}


def with_text_arguments(message: Message) -> Message:
    """Returns a message with the arguments of its calls as JSON text."""
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [_call_with_text_arguments(call) for call in message["tool_calls"]]}


def _call_with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, SpeltArguments):
        arguments = arguments.spelling
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}


class TemplateTraits:
    """Answers questions about one template. Each trial runs when a row first needs its answer."""

    def __init__(self, render: Render) -> None:
        self._render = render

    def _try(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        """Renders a trial conversation, or returns "" if the template refuses it.

        Without `tools`, it is rendered with the generation prompt.
        """
        try:
            return self._render(messages, tools is None, tools)
        except RowError:
            return ""

    def _try_calls(self, *messages: Message) -> str:
        fitted = map(with_text_arguments, messages) if self.wants_text_arguments else messages
        return self._try([_QUESTION, *fitted], _TOOLS)

    @cached_property
    def has_developer_role(self) -> bool:
        return "TrialRule" in self._try([{"role": "developer", "content": "TrialRule"}, _QUESTION])

    def keeps_instructions(self, roles: tuple[str, ...]) -> bool:
        """Tells whether all the system and developer messages are printed, in a conversation that starts with these."""
        messages = [{"role": role, "content": f"TrialRule{index}."} for index, role in enumerate(roles)]
        text = self._try([*messages, _QUESTION])
        return all(message["content"] in text for message in messages)

    @cached_property
    def wants_text_arguments(self) -> bool:
        """Whether a call's arguments are printed as JSON when given as text, and not when given as an object."""
        as_object = self._try([_QUESTION, _calls(1)], _TOOLS)
        if "TrialValue1" in as_object and "{'x': " not in as_object:  # The latter is how Python prints a dict.
            return False
        return '{"x": "TrialValue1"}' in self._try([_QUESTION, with_text_arguments(_calls(1))], _TOOLS)

    @cached_property
    def takes_one_call(self) -> bool:
        """Whether a message may have one call, but not two."""
        single, double = (self._try_calls(message) for message in (_calls(1), _calls(1, 2)))
        return "TrialValue1" in single and not ("TrialValue1" in double and "TrialValue2" in double)

    @cached_property
    def credits_last_call(self) -> bool:
        """Whether each result is printed under the name of the latest call, whichever call it answers."""
        text = self._try_calls(_calls(1), _calls(2), _result(1, "One"), _result(2, "Two"))
        return text.count("trial_tool_2") > text.count("trial_tool_1")

    @cached_property
    def names_results(self) -> bool:
        """Whether the render shows which call a result answers. Otherwise only their order does."""
        straight = self._try_calls(_calls(1, 2), _result(1, "One"), _result(2, "Two"))
        return straight != self._try_calls(_calls(1, 2), _result(2, "One"), _result(1, "Two"))
