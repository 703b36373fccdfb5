"""Rewrites a conversation into the form that its chat template takes, where that keeps the meaning."""

from functools import cache
from itertools import groupby
from typing import Any

from lora_bridge.data.messages import Conversation, Message
from lora_bridge.data.report import Remark
from lora_bridge.data.trials import Render, TemplateTraits, with_text_arguments

_Turn = tuple[Message, bool]  # a message, and whether the loss covers it
_PLAIN_ROLES = ("user", "assistant")


class Fitter:
    """Fits conversations to one template. A conversation that the template already takes whole stays as it is."""

    def __init__(self, render: Render) -> None:
        self._traits = TemplateTraits(render)
        self._keeps_instructions = cache(self._traits.keeps_instructions)

    def fit(self, conversation: Conversation, remarks: list[Remark]) -> tuple[list[Message], list[bool]]:
        """Returns the messages to render, and for each whether the loss covers it."""
        messages = conversation.messages
        if all(message["role"] in _PLAIN_ROLES and "tool_calls" not in message for message in messages):
            return messages, conversation.trained
        turns = list(zip(map(self._with_known_role, messages), conversation.trained, strict=True))
        count = conversation.num_instructions()
        if count > 1 and not self._keeps_instructions(tuple(message["role"] for message, _ in turns[:count])):
            turns[:count] = [(_joined([message for message, _ in turns[:count]]), False)]
        if any("tool_calls" in message for message in messages):
            turns = self._fit_tool_use(turns, remarks)
            if self._traits.wants_text_arguments:
                turns = [(with_text_arguments(message), trained) for message, trained in turns]
        return [message for message, _ in turns], [trained for _, trained in turns]

    def _with_known_role(self, message: Message) -> Message:
        is_unknown = message["role"] == "developer" and not self._traits.has_developer_role
        return message | {"role": "system"} if is_unknown else message

    def _fit_tool_use(self, turns: list[_Turn], remarks: list[Remark]) -> list[_Turn]:
        """Fits consecutive tool-call messages to the template, together with the tool results that follow them."""
        runs = [(kind, list(run)) for kind, run in groupby(turns, lambda turn: _kind(turn[0]))]
        fitted: list[_Turn] = []
        for index, (kind, run) in enumerate(runs):
            if kind == "calls":
                results = runs[index + 1][1] if index + 1 < len(runs) and runs[index + 1][0] == "tool" else []
                fitted += self._fit_exchange(run, [message for message, _ in results], remarks)
            elif kind != "tool" or index == 0 or runs[index - 1][0] != "calls":
                fitted += run
        return fitted

    def _fit_exchange(self, asks: list[_Turn], results: list[Message], remarks: list[Remark]) -> list[_Turn]:
        calls = [call for message, _ in asks for call in message["tool_calls"]]
        answered = _match_results(calls, results)
        pairs = [(number, _labelled(result, calls[number])) for number, result in zip(answered, results, strict=True)]
        if not all(_agrees(result, calls[number]) for number, result in pairs):
            remarks.append("have a tool result whose name or id is not that of a call")
        if len(calls) > 1:
            must_split = len(calls) > len(asks) and self._traits.takes_one_call
            if must_split or (results and self._traits.credits_last_call):
                return _in_alternation(asks, pairs)
            if results and not self._traits.names_results:
                pairs.sort(key=lambda pair: pair[0])
                if sorted(answered) != list(range(len(answered))):
                    remarks.append("have tool results that the template cannot tie to their calls")
        return [*asks, *((result, False) for _, result in pairs)]


def _kind(message: Message) -> str:
    return "calls" if "tool_calls" in message else message["role"]


def _joined(messages: list[Message]) -> Message:
    """Returns one message that has the text and the other keys of all `messages`, and the role of the first."""
    merged = {key: value for message in reversed(messages) for key, value in message.items()}
    return merged | {"content": "\n\n".join(filter(None, (message["content"] for message in messages)))}


def _match_results(calls: list[dict[str, Any]], results: list[Message]) -> list[int]:
    """Returns the index of the call that each result answers: by its id, else by its name, else by its place."""
    candidates = []
    for result in results:
        by_id = [i for i, call in enumerate(calls) if "id" in call and call["id"] == result.get("tool_call_id")]
        by_name = [i for i, call in enumerate(calls) if call["function"]["name"] == result.get("name")]
        candidates.append([i for i in by_id if i in by_name] or by_id or by_name or list(range(len(calls))))
    answered: dict[int, int] = {}
    for index in sorted(range(len(results)), key=lambda index: len(candidates[index])):  # The surest go first.
        taken = set(answered.values())
        answered[index] = next((i for i in candidates[index] if i not in taken), candidates[index][-1])
    return [answered[index] for index in range(len(results))]


def _labelled(result: Message, call: dict[str, Any]) -> Message:
    """Returns a result with its call's name and id where it has none, since templates read one or the other."""
    labels = {"name": call["function"]["name"], "tool_call_id": call.get("id")}
    return result | {key: value for key, value in labels.items() if value and not result.get(key)}


def _agrees(result: Message, call: dict[str, Any]) -> bool:
    return result.get("name") == call["function"]["name"] and (result.get("tool_call_id") or None) == call.get("id")


def _in_alternation(asks: list[_Turn], results: list[tuple[int, Message]]) -> list[_Turn]:
    """Gives each call a message of its own, followed by its results. A message's text stays with its first call."""
    turns: list[_Turn] = []
    number = 0
    for message, trained in asks:
        for place, call in enumerate(message["tool_calls"]):
            base = {"role": message["role"], "content": ""} if place else message
            turns.append((base | {"tool_calls": [call]}, trained))
            turns += [(result, False) for answered, result in results if answered == number]
            number += 1
    return turns
