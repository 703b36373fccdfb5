"""Checks that every piece of text in a conversation reaches its render, since templates skip what they do not know.

A piece is kept if its text is in the render, and the template prints that place at all. The second test catches a
piece that is short, or repeated elsewhere. It takes one more render, with a marker in each place, for each shape of
conversation.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lora_bridge.data.cells import is_filled
from lora_bridge.data.messages import Message
from lora_bridge.data.rows import RowError
from lora_bridge.data.trials import Render, trial_tool

TOOL_CALL = "a tool call"
MESSAGE_KEY = "message key"
_KNOWN_KEYS = frozenset(("role", "content", "reasoning_content", "thinking", "tool_calls"))
_RESULT_KEYS = ("name", "tool_call_id")  # These tie a result to its call, whether or not they are printed.
_THINK_END = "</think>"
# Templates trim, indent and quote text, and move its reasoning, so a text may be printed in these fragments.
_BREAKS = re.compile(r"""</?think>|[\x00-\x1f"'\\]""")
_MAX_SHAPES = 4096


class Piece(NamedTuple):
    """Holds one part of a conversation that a template may leave out, such as a message's text or its reasoning."""

    place: int  # the index of its message, or -1 for the tools
    kind: str  # words for the summary, such as "a system message"
    key: str  # for the kind MESSAGE_KEY, which one
    value: Any


# Given a piece, returns the text to put in its place.
_Replace = Callable[[Piece], str]


class Coverage:
    """Finds the pieces that one template, with one set of variables, leaves out."""

    def __init__(self, render: Render, source: str) -> None:
        self._render = render
        self._source = source
        self._printed: dict[object, list[bool]] = {}

    def left_out(self, text: str, messages: list[Message], tools: list[Any] | None, is_prompt: bool) -> list[Piece]:
        """Returns the pieces of `messages` and `tools` that are not in `text`, their render."""
        pieces: list[Piece] = []

        def collect(piece: Piece) -> str:
            pieces.append(piece)
            return f"Piece{len(pieces)}Marker"

        marked = [_with_markers(message, place, collect) for place, message in enumerate(messages)]
        marked_tools = [trial_tool(collect(Piece(-1, "tool schemas", "", tools)))] if tools else None
        shape = (is_prompt, *(message["role"] for message in messages), *(piece[:3] for piece in pieces))
        if (printed := self._printed.get(shape)) is None:
            if len(self._printed) == _MAX_SHAPES:
                self._printed.clear()
            printed = self._printed[shape] = self._printed_places(marked, marked_tools, is_prompt, pieces)
        search = TextSearch(text)
        return [
            piece
            for piece, is_printed in zip(pieces, printed, strict=True)
            if not (is_printed and search.has_all(piece.value, is_schema=piece.place < 0))
        ]

    def _printed_places(
        self, marked: list[Message], tools: list[Any] | None, is_prompt: bool, pieces: list[Piece]
    ) -> list[bool]:
        try:
            text = self._render(marked, is_prompt, tools)
        except RowError:  # The template checks the values themselves, so only the search for them can tell.
            return [True] * len(pieces)
        return [
            f"Piece{number}Marker" in text
            if piece.kind != MESSAGE_KEY or isinstance(piece.value, str)
            else mentions(self._source, piece.key)
            for number, piece in enumerate(pieces, start=1)
        ]


def mentions(source: str, name: str) -> bool:
    """Tells whether a template's source has the word `name`, without which it cannot read that key or variable."""
    return name in source and re.search(rf"\b{re.escape(name)}\b", source) is not None


def _with_markers(message: Message, place: int, replace: _Replace) -> Message:
    """Returns a copy of a message in which each `Piece` is swapped for the marker that `replace` gives it."""
    marked = dict(message)
    role = message["role"]
    content = message["content"]
    if is_filled(content):
        marked["content"] = ""
        if role == "assistant" and _THINK_END in content:
            thought, _, content = content.rpartition(_THINK_END)
            if is_filled(thought.replace("<think>", "")):
                marked["content"] = f"<think>\n{replace(Piece(place, 'reasoning', _THINK_END, thought))}\n</think>\n\n"
        if is_filled(content):
            marked["content"] += replace(Piece(place, _content_kind(message), "", content))
    if len(message) == 2:
        return marked
    if is_filled(reasoning := message.get("reasoning_content")):
        marked["reasoning_content"] = marked["thinking"] = replace(Piece(place, "reasoning", "", reasoning))
    if "tool_calls" in message:
        marked["tool_calls"] = [_call_with_markers(call, place, replace) for call in message["tool_calls"]]
    for key, value in message.items():
        if key not in _KNOWN_KEYS and is_filled(value) and not (role == "tool" and key in _RESULT_KEYS):
            marker = replace(Piece(place, MESSAGE_KEY, key, value))
            marked[key] = marker if isinstance(value, str) else value
    return marked


def _content_kind(message: Message) -> str:
    if "tool_calls" in message:
        return "text beside a tool call"
    role = message["role"]
    return "a tool result" if role == "tool" else "an answer" if role == "assistant" else f"a {role} message"


def _call_with_markers(call: dict[str, Any], place: int, replace: _Replace) -> dict[str, Any]:
    name = replace(Piece(place, TOOL_CALL, "", call["function"]["name"]))
    arguments = call["function"]["arguments"]
    if is_filled(arguments):
        marked = {"x": replace(Piece(place, "tool arguments", "", arguments))}
        arguments = json.dumps(marked) if isinstance(arguments, str) else marked
    return call | {"function": {"name": name, "arguments": arguments}}


def _texts(value: Any, is_schema: bool, has_own_keys: bool) -> Iterator[str]:
    """Yields the strings, numbers and keys in a value. A schema's keywords and types are left out: they get respelt."""
    if isinstance(value, dict):
        for key, item in value.items():
            if has_own_keys:
                yield str(key)
            elif key == "type":
                continue
            if isinstance(item, str):
                yield item
            else:
                yield from _texts(item, is_schema, not is_schema or (key == "properties" and not has_own_keys))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, is_schema, not is_schema)
    elif isinstance(value, str):
        yield value
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield json.dumps(value)


class TextSearch:
    """Looks for texts in one render. Each search starts where the last one ended, which keeps long rows linear."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0

    def has_all(self, value: Any, *, is_schema: bool = False) -> bool:
        """Tells whether every text in `value` is in the render."""
        if isinstance(value, str):
            return self._has(value)
        return all(map(self._has, _texts(value, is_schema, not is_schema)))

    def _has(self, text: str) -> bool:
        return self._finds(text.strip()) or all(
            self._finds(fragment) or self._finds(json.dumps(fragment)[1:-1])
            for fragment in map(str.strip, _BREAKS.split(text))
        )

    def _finds(self, text: str) -> bool:
        found = self._text.find(text, self._position)
        if found < 0:
            found = self._text.find(text)
        if found >= 0:
            self._position = found + len(text)
        return found >= 0
