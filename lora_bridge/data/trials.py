"""Finds out which forms of message a chat template takes, by rendering small trial conversations with it."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from lora_bridge.data.messages import Message
from lora_bridge.data.rows import RowError
from lora_bridge.data.tools import SpeltArguments

# Takes messages, whether to add the generation prompt, and tools.
Render = Callable[[list[Message], bool, list[Any] | None], str]

_QUESTION = {"role": "user", "content": "TrialQuestion"}


def trial_tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "Any."}}, "required": ["x"]}
    return {"type": "function", "function": {"name": name, "description": "A trial.", "parameters": parameters}}


def _calls(*numbers: int) -> Message:
    functions = {n: {"name": f"trial_tool_{n}", "arguments": {"x": f"TrialValue{n}"}} for n in numbers}
    calls = [{"id": f"call0000{n}", "type": "function", "function": function} for n, function in functions.items()]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(number: int, content: str) -> Message:
    return {"role": "tool", "content": content, "name": f"trial_tool_{number}", "tool_call_id": f"call0000{number}"}


class CallForm(NamedTuple):
    """Says how a template wants a message that has tool calls."""

    text_arguments: bool = False  # as JSON text, not as an object
    null_content: bool = False  # None, not "", where the message has no text

    def apply(self, message: Message) -> Message:
        """Returns `message` in this form."""
        if "tool_calls" not in message or not any(self):
            return message
        message = dict(message)
        if self.text_arguments:
            message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        if self.null_content:
            message["content"] = message["content"] or None
        return message


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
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

    def _try(self, messages: list[Message], form: CallForm | None = None) -> str:
        """Returns the render of a trial, or "" if the template refuses it. A trial of calls gives their `form`."""
        try:
            if form is None:
                return self._render(messages, True, None)
            tools = [trial_tool("trial_tool_1"), trial_tool("trial_tool_2")]
            return self._render([_QUESTION, *map(form.apply, messages)], False, tools)
        except RowError:
            return ""

    @cached_property
    def has_developer_role(self) -> bool:
        return "TrialRule" in self._try([{"role": "developer", "content": "TrialRule"}, _QUESTION])

    def keeps_instructions(self, roles: tuple[str, ...]) -> bool:
        """Tells whether all the system and developer messages are printed, in a conversation that starts with these."""
        messages = [{"role": role, "content": f"TrialRule{index}."} for index, role in enumerate(roles)]
        text = self._try([*messages, _QUESTION])
        return all(message["content"] in text for message in messages)

    @cached_property
    def call_form(self) -> CallForm:
        """The first form in which a call is printed, with its arguments as anything but Python's text of a dict."""
        for form in (CallForm(), CallForm(True), CallForm(False, True), CallForm(True, True)):
            text = self._try([_calls(1)], form)
            if "TrialValue1" in text and "{'x': " not in text and '{\\"x\\": ' not in text:
                return form
        return CallForm()

    @cached_property
    def takes_one_call(self) -> bool:
        """Whether a message may have one call, but not two."""
        single, double = (self._try([message], self.call_form) for message in (_calls(1), _calls(1, 2)))
        return "TrialValue1" in single and not ("TrialValue1" in double and "TrialValue2" in double)

    @cached_property
    def credits_last_call(self) -> bool:
        """Whether each result is printed under the name of the latest call, whichever call it answers."""
        text = self._try([_calls(1), _calls(2), _result(1, "One"), _result(2, "Two")], self.call_form)
        return text.count("trial_tool_2") > text.count("trial_tool_1")

    @cached_property
    def names_results(self) -> bool:
        """Whether the render shows which call a result answers. Otherwise only their order does."""
        straight = self._try([_calls(1, 2), _result(1, "One"), _result(2, "Two")], self.call_form)
        return straight != self._try([_calls(1, 2), _result(2, "One"), _result(1, "Two")], self.call_form)
