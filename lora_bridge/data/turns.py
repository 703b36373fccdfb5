"""Finds the assistant's turns in a rendered conversation, with no help from generation markers.

Rendering message by message fails on templates that depend on context: Qwen3 and gpt-oss drop earlier reasoning, and
gpt-oss ends its last turn with another token. So the strings that open and close a turn are learnt once, from trial
conversations, and then looked up in the whole render. Rows are escaped, so only the template can have written them.
"""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from itertools import groupby, pairwise

from lora_bridge.data.encoder import Span
from lora_bridge.data.escapes import any_of
from lora_bridge.data.messages import Message
from lora_bridge.data.rows import RowError
from lora_bridge.errors import UserError

Render = Callable[[list[Message], bool], str]  # messages, and whether to add the generation prompt

_TEXTS = ("TrialQuestionOne", "TrialAnswerOne", "TrialQuestionTwo", "TrialAnswerTwo")
_TRIAL = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, _TEXTS, strict=True)]
_TRIAL_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": "call00001", "type": "function", "function": {"name": "trial", "arguments": {"x": _TEXTS[1]}}}
    ],
}


class TurnFinder:
    """Learns how one chat template opens and closes an assistant's turn, and finds such turns in its output.

    `stops` are the tokens that end a turn. `reserved` are the strings that must be escaped in rows, so that only the
    template can write them.
    """

    def __init__(self, render: Render, added_tokens: Collection[str], special: Collection[str], stops: Collection[str]):
        self._pieces = re.compile(f"{any_of(added_tokens)}|.", re.DOTALL)
        special_token = re.compile(any_of(special))
        question, answer, next_question, _ = _TEXTS
        single = render(_TRIAL[:2], False)
        if question not in single or answer not in single:
            raise UserError("The chat template leaves out the user's or the assistant's text. Set data.chat_template.")
        double = single
        with suppress(RowError):  # Some templates take one exchange only.
            double = render(_TRIAL, False)

        prompted = render(_TRIAL[:1], True).rpartition(question)[2]
        user_end = self._common_prefix(prompted, render(_TRIAL[:1], False).rpartition(question)[2])
        # Mistral's templates have no generation prompt: there the end of the user's turn opens the assistant's.
        self._opening = prompted[len(user_end) :] or prompted
        skipped = len(prompted) - len(self._opening)
        # The opening may go on beyond the header that all turns share, as with `<think>`.
        self._header = self._opening
        for text in (single, double):
            self._header = self._common_prefix(self._header, text.partition(question)[2][skipped:])

        last_end = single.rpartition(answer)[2]
        earlier_end = double.partition(answer)[2].partition(next_question)[0]
        self.stops = {*stops, *special_token.findall(last_end)[:1]}
        with suppress(RowError):  # Not every template knows tools.
            call_end = render([_TRIAL[0], _TRIAL_CALL], False).partition(answer)[2]
            self.stops.update(special_token.findall(call_end)[-1:])
        closers = self.stops | set(special_token.findall(earlier_end)[:1])
        # With no token to end a turn, the text that leads to the next one ends it, and is not supervised.
        self._separator = earlier_end if earlier_end.strip() and not special_token.search(earlier_end) else None
        self._closer = re.compile(any_of(filter(None, [*closers, self._separator])))
        self._render = render
        self._earlier_end = earlier_end
        self.reserved = [*closers, *(text for text in (self._header, self._separator) if text and text.strip())]

    def _common_prefix(self, first: str, second: str) -> str:
        """Returns the longest common prefix that does not end inside an added token."""
        pieces = []
        for piece, other in zip(self._pieces.findall(first), self._pieces.findall(second), strict=False):
            if piece != other:
                break
            pieces.append(piece)
        return "".join(pieces)

    def _turn_end(self, text: str, position: int) -> int:
        """Returns the end of the assistant's turn whose content starts at `position`."""
        while closer := self._closer.search(text, position):
            if closer.group() == self._separator:
                return closer.start()
            position = closer.end()
            # gpt-oss closes its analysis and writes the next header itself, all within one turn.
            if closer.group() in self.stops or not (self._header and text.startswith(self._header, position)):
                return position
        return len(text)

    def _spans_after_headers(self, text: str) -> list[Span]:
        spans: list[Span] = []
        position = 0
        while self._header.strip() and (found := text.find(self._header, position)) >= 0:
            start = found + len(self._opening if text.startswith(self._opening, found) else self._header)
            position = self._turn_end(text, start)
            spans.append((start, position))
        return spans

    def missing_stop(self, *, after_call: bool) -> str | None:
        """Returns the stop token that the template would write after a last turn, if another message followed it.

        GLM's templates end a turn with the token that opens the next role's.
        """
        following = self._after_call if after_call else ""
        stop = re.search(any_of(self.stops), following + self._earlier_end)
        return stop.group() if stop else None

    @cached_property
    def _after_call(self) -> str:
        """The text that the template writes between a tool call's arguments and its result, or "" if it refuses."""
        with suppress(RowError):
            result = {"role": "tool", "content": _TEXTS[2], "name": "trial", "tool_call_id": "call00001"}
            return self._render([_TRIAL[0], _TRIAL_CALL, result], False).partition(_TEXTS[1])[2].partition(_TEXTS[2])[0]
        return ""

    def is_closed(self, turn_text: str) -> bool:
        """Tells whether a turn's text has a token or separator that ends it."""
        return bool(self._closer.search(turn_text))

    def find(self, text: str, messages: list[Message], render: Render) -> list[tuple[list[int], Span]]:
        """Returns each assistant turn's message indices, and its span from after the header through its stop token."""
        indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        turns = [[index] for index in indices]
        spans = self._spans_after_headers(text)
        if len(spans) != len(turns):
            # A template may join the assistant's consecutive messages into one turn.
            groups = groupby(range(len(messages)), key=lambda index: messages[index]["role"])
            joined = [list(group) for role, group in groups if role == "assistant"]
            if len(spans) == len(joined):
                turns = joined
            else:  # Some turns have no header, as after a tool's result in Mistral's templates.
                prompts = (render(messages[:index], True) for index in indices)
                spans = [
                    (len(prompt), self._turn_end(text, len(prompt))) for prompt in prompts if text.startswith(prompt)
                ]
        if len(spans) != len(turns) or self._overruns(text, spans, ends_conversation=indices[-1] == len(messages) - 1):
            raise RowError(
                f"cannot tell where the {len(indices)} assistant turns start and end under this chat template. "
                "Check the order of the roles, or set data.chat_template."
            )
        return list(zip(turns, spans, strict=True))

    def _overruns(self, text: str, spans: list[Span], ends_conversation: bool) -> bool:
        """Tells whether a span reaches into the next turn or into another role's message."""
        overlap = any(end > start for (_, end), (start, _) in pairwise(spans))
        start, end = spans[-1]
        return overlap or (not ends_conversation and end == len(text) and not self.is_closed(text[start:]))
