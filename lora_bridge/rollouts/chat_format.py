"""What the model's chat template says about turns: how a tool is called, and which tokens lead to the next turn.

Those tokens are cut from the rendering of a small made-up conversation. The real one is never rendered again, since
templates rewrite earlier turns (Qwen3 and gpt-oss drop their reasoning), and text may tokenise otherwise than sampled.
"""

import copy
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import AddedToken, PreTrainedTokenizerBase

from lora_bridge.data.encoder import Encoder, Rendered, special_tokens
from lora_bridge.data.escapes import any_of
from lora_bridge.data.messages import Conversation, Message
from lora_bridge.data.rows import RowError
from lora_bridge.data.template import Template
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection
from lora_bridge.rollouts.tool_calls import CALL_READERS, CallReader, ToolCall

_QUESTION, _ANSWER, _REPLY = "question-7f3a", "answer-7f3a", "reply-7f3a"
_TAG = re.compile(r"<.+>|\[.+\]")


class ChatFormat:
    """Reads calls to the `tools` out of a turn, and encodes what a tool or an environment answers.

    Making one refuses a template that cannot carry such a conversation. `stop_token_ids` also has the token that ends
    a turn with a call.
    """

    def __init__(
        self,
        section: DataSection,
        tokenizer: PreTrainedTokenizerBase,
        stop_token_ids: Collection[int],
        tools: list[dict[str, Any]] | None,
    ) -> None:
        self._special = special_tokens(tokenizer)
        self.stop_token_ids = frozenset(stop_token_ids)
        guarded = _with_tags_as_special(tokenizer)
        self._template = Template(section, guarded, stop_token_ids)
        self._encoder = Encoder(guarded)
        self._tools = tools
        self._end_of_answer = self._find_end(self._render(_user_exchange(_REPLY)), "a second user message")
        self._reader: CallReader | None = None
        if tools:
            name = tools[0]["function"]["name"]
            text = self._render(_tool_exchange([name], [_REPLY]))
            self._end_of_call = self._find_end(text, "tool calls and their results")
            turn = text[text.index(_QUESTION) : _position(text, self._end_of_call)]
            self._reader = _find_reader(turn, name)
            if len(self._reader(turn * 2)) > 1:
                self._check_parallel_calls(name)
            self.stop_token_ids |= {tokenizer.convert_tokens_to_ids(self._end_of_call)}

    def read_calls(self, turn: str) -> list[ToolCall]:
        """Returns the calls in the text of a turn."""
        return self._reader(turn) if self._reader else []

    def user_tokens(self, message: str, variables: dict[str, Any]) -> NDArray[np.int64]:
        """Returns all the tokens between the stop token of one turn and the next turn, around a user's message."""
        return self._tokens_after(self._end_of_answer, self._render(_user_exchange(message), variables))

    def tool_tokens(self, names: Sequence[str], results: Sequence[str], variables: dict[str, Any]) -> NDArray[np.int64]:
        """Does the same for the results of a turn's calls to the tools with these `names`."""
        return self._tokens_after(self._end_of_call, self._render(_tool_exchange(names, results), variables))

    def _render(self, exchange: list[Message], variables: dict[str, Any] | None = None) -> str:
        messages = [{"role": "user", "content": _QUESTION}, *exchange]
        conversation = Conversation(messages, [False] * len(messages))
        conversation.tools = self._tools
        conversation.variables = variables or {}
        try:
            return self._template.render_prompt(conversation).text
        except RowError as error:
            raise UserError(f"Cannot render a conversation of several turns: {error}") from None

    def _check_parallel_calls(self, name: str) -> None:
        text = self._render(_tool_exchange([name, name], [_REPLY, ""]))
        if _REPLY not in text.partition(_ANSWER)[2]:
            raise UserError(
                "grpo.tools: the model can make several calls in a turn, and the chat template does not write all of "
                "them with their results. Set data.chat_template to one that does."
            )

    def _find_end(self, text: str, what: str) -> str:
        """Returns the token that ends the assistant's turn in a made-up conversation: a stop token, if there is one."""
        between = text.partition(_ANSWER)[2].partition(_REPLY)[0] if _REPLY in text else ""
        stops = [token for index, token in self._special.items() if index in self.stop_token_ids]
        found = re.search(any_of(stops), between) or re.search(any_of(self._special.values()), between)
        if not found:
            raise UserError(
                f"The chat template does not write {what} after a turn that ends with a special token. "
                "Set data.chat_template to one that does."
            )
        return found[0]

    def _tokens_after(self, end: str, text: str) -> NDArray[np.int64]:
        # With the end token in front, since some tokenizers treat the start of a text differently.
        ((token_ids, _),) = self._encoder.encode([Rendered(text[_position(text, end) :])])
        return np.array(token_ids[1:], np.int64)


def _position(text: str, end: str) -> int:
    return text.index(end, text.index(_ANSWER))


def _user_exchange(message: str) -> list[Message]:
    return [{"role": "assistant", "content": _ANSWER}, {"role": "user", "content": _encodable(message)}]


def _tool_exchange(names: Sequence[str], results: Sequence[str]) -> list[Message]:
    calls = []
    replies = []
    for index, (name, result) in enumerate(zip(map(_encodable, names), results, strict=True)):
        identity = f"call{index:05}"
        call = ToolCall(name, {"text": _ANSWER if index == len(names) - 1 else ""})
        calls.append(call.as_message_part() | {"id": identity})
        replies.append({"role": "tool", "name": name, "tool_call_id": identity, "content": _encodable(result)})
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *replies]


def _encodable(text: str) -> str:
    """Replaces lone surrogates, which a program's output may hold and no tokenizer takes."""
    return text.encode(errors="replace").decode()


def _find_reader(turn: str, name: str) -> CallReader:
    for reader in CALL_READERS:
        if [(call.name, call.arguments) for call in reader(turn)] == [(name, {"text": _ANSWER})]:
            return reader
    raise UserError(
        "grpo.tools: the chat template writes tool calls in a format that lora_bridge cannot read. It reads those of "
        "gpt-oss, Qwen, GLM and Llama 3. Set data.chat_template, or read the calls in a grpo.environment."
    )


def _with_tags_as_special(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Returns a copy in which added tokens such as `</tool_response>` are special too, so no text can forge them."""
    guarded = copy.deepcopy(tokenizer)
    tags = [
        AddedToken(token.content, special=True, normalized=False, lstrip=token.lstrip, rstrip=token.rstrip)
        for token in tokenizer.added_tokens_decoder.values()
        if not token.special and _TAG.fullmatch(token.content)
    ]
    guarded.add_tokens(tags, special_tokens=True)
    return guarded
