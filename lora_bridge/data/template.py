"""Renders conversations with the model's chat template, or as plain text where it has none."""

import json
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_bridge.data.encoder import Rendered, special_tokens
from lora_bridge.data.escapes import Escaper
from lora_bridge.data.messages import Conversation, Message, check_unicode
from lora_bridge.data.rows import RowError
from lora_bridge.data.turns import TurnFinder
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Templates that print today's date get this one, or the data would change overnight and a run could not resume.
_DEFAULT_TODAY = "2026-01-01"
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MAX_TEMPLATE_BYTES = 1 << 20
_RESERVED_ARGS = {
    *("conversation", "conversations", "messages", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "return_dict", "return_assistant_tokens_mask", "sanitize_control_tokens"),
}


def read_template_file(name: str) -> str:
    """Returns the text of the file that `data.chat_template` names."""
    try:
        with Path(name).expanduser().open("rb") as file:
            content = file.read(_MAX_TEMPLATE_BYTES + 1)
        if len(content) > _MAX_TEMPLATE_BYTES:
            raise UserError(f"data.chat_template: {name} is over the limit of 1 MiB. Give the path of a .jinja file.")
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except (OSError, UnicodeError, RuntimeError) as error:
        raise UserError(f"data.chat_template: cannot read it ({error}). Give the path of a .jinja file.") from None


def _with_fixed_date(source: str, today: object) -> str:
    """Replaces each `strftime_now(...)` in a template's source with the date `today` in that format."""
    try:
        day = date.fromisoformat(str(today))
    except ValueError:
        raise UserError(f"data.template_args.today is {today!r}. Write a date such as {_DEFAULT_TODAY}.") from None
    source = _CLOCK.sub(lambda call: call[1] + day.strftime(call[2]) + call[1], source)
    if "strftime_now(" in source:
        raise UserError(
            "The chat template reads the clock with a computed format, so the data would change from day to day. "
            "Set data.chat_template to a copy that gives strftime_now a plain string."
        )
    return source


class Template:
    """Renders rows to text, and finds the spans of that text that the loss covers.

    `counts` tallies, by reason, the rows that were rendered in a way that their author may not expect.
    """

    def __init__(
        self, section: DataSection, tokenizer: "PreTrainedTokenizerBase", stop_token_ids: Collection[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._args = dict(section.template_args)
        if reserved := _RESERVED_ARGS & self._args.keys():
            raise UserError(f"data.template_args cannot set {min(reserved)!r}. Remove it.")
        source = read_template_file(section.chat_template) if section.chat_template else tokenizer.chat_template
        self._sources: dict[str, str] = {
            name: _with_fixed_date(text, self._args.get("today", _DEFAULT_TODAY))
            for name, text in (source if isinstance(source, dict) else {"default": source}).items()
            if text
        }
        if self._sources and "default" not in self._sources:
            raise UserError("The model has several chat templates and no default. Set data.chat_template.")
        self._special = list(special_tokens(tokenizer).values())
        added = tokenizer.added_tokens_decoder
        self._added = [token.content for token in added.values()]
        self._stops = sorted({added[i].content for i in (*stop_token_ids, tokenizer.eos_token_id) if i in added})
        self._plain_escaper = Escaper(self._special)
        self.counts: Counter[str] = Counter()

    def identity(self) -> list[Any]:
        """Returns all that rendering depends on besides the recipe and the vocabulary, for the cache's key."""
        return [self._sources, self._stops, self._tokenizer.special_tokens_map, self._start_of_text]

    def turn_end_ids(self) -> set[int]:
        """Returns the tokens with which the template ends the assistant's last turn. A model's config may omit them."""
        with suppress(UserError):  # Sampling can use a template that renders prompts only.
            if self._sources:
                return set(self._tokenizer.convert_tokens_to_ids(list(self._turn_finder.stops)))
        return set()

    @cached_property
    def _start_of_text(self) -> str:
        """Returns the BOS token if the tokenizer starts every text with one, and "" otherwise."""
        bos_id = self._tokenizer.bos_token_id
        return self._tokenizer.bos_token if self._tokenizer.encode("a")[:1] == [bos_id] else ""

    @cached_property
    def _turn_finder(self) -> TurnFinder:
        return TurnFinder(self._render, self._added, self._special, self._stops)

    @cached_property
    def _chat_escaper(self) -> Escaper:
        # A string that holds a special token is broken along with it.
        plain = [text for text in self._turn_finder.reserved if not any(token in text for token in self._special)]
        return Escaper([*self._special, *plain])

    def _render(self, messages: list[Message], add_generation_prompt: bool, tools: list[Any] | None = None) -> str:
        source = self._sources.get("tool_use" if tools else "default", self._sources["default"])
        args = {**self._args, "tools": tools} if tools else self._args
        try:
            text = self._tokenizer.apply_chat_template(
                messages, chat_template=source, add_generation_prompt=add_generation_prompt, tokenize=False, **args
            )
        except Exception as error:  # A template is a program, and can raise anything.
            fix = "Fix the row, or set data.chat_template."
            raise RowError(f"the chat template fails ({type(error).__name__}: {error}). {fix}") from None
        if not text.isascii():
            check_unicode(text, "the row")
        return text

    def _escape(self, escaper: Escaper, value: Any) -> Any:
        escaped = escaper.escape(value)
        if escaped != value and self._plain_escaper.escape(value) != value:
            self.counts["spell a special token, which stays text"] += 1
        return escaped

    def _plain_parts(self, conversation: Conversation, roles: list[str]) -> list[str]:
        """Returns the text of each message, for a model without a chat template.

        The messages must have exactly these `roles`. A system message before them is joined to the first text.
        """
        found = [message["role"] for message in conversation.messages]
        if found not in (roles, ["system", *roles]) or conversation.tools or "tool_calls" in conversation.messages[-1]:
            raise RowError("this conversation needs a chat template, and the model has none. Set data.chat_template.")
        texts = self._escape(self._plain_escaper, [message["content"] for message in conversation.messages])
        if found != roles:
            texts[:2] = ["\n\n".join(texts[:2])]
        if not (texts[0][-1:].isspace() or "".join(texts[1:])[:1].isspace()):
            texts[0] += "\n"
        return texts

    def _plain(self, prompt: str, answer: str, trained: bool) -> Rendered:
        if self._tokenizer.eos_token is None:
            raise UserError("The tokenizer has no eos_token to end a text with. Set one in its tokenizer_config.json.")
        prompt = self._start_of_text + prompt
        text = prompt + answer + self._tokenizer.eos_token
        return Rendered(text, [(len(prompt), len(text))] if trained else [])

    def render_prompt(self, conversation: Conversation) -> Rendered:
        """Renders a conversation up to the point where the assistant starts to answer."""
        if not self._sources:
            return Rendered(self._start_of_text + self._plain_parts(conversation, ["user"])[0])
        messages, tools = self._escape(self._plain_escaper, [conversation.messages, conversation.tools])
        return Rendered(self._render(messages, True, tools))

    def render_example(self, example: Conversation | str) -> Rendered:
        """Renders a whole conversation or a plain text, with the spans that the loss covers."""
        if isinstance(example, str):
            return self._plain("", self._escape(self._plain_escaper, example), bool(example.strip()))
        if not any(example.trained):
            return Rendered("")
        if not self._sources:
            prompt, answer = self._plain_parts(example, ["user", "assistant"])
            self._check_kept(example.messages[-1:], answer, is_last=True)
            return self._plain(prompt, answer, True)
        messages, tools = self._escape(self._chat_escaper, [example.messages, example.tools])
        text = self._render(messages, False, tools)
        spans = []
        for indices, (start, end) in self._turn_finder.find(text, messages, partial(self._render, tools=tools)):
            if any(example.trained[index] for index in indices):
                turn = [messages[index] for index in indices]
                self._check_kept(turn, text[start:end], is_last=indices[-1] == len(messages) - 1)
                spans.append((start, end))
        if not self._turn_finder.is_closed(text[slice(*spans[-1])]):
            self.counts["get no stop token from the template"] += 1
        return Rendered(text, spans)

    def _check_kept(self, turn: list[Message], text: str, is_last: bool) -> None:
        """Checks that a turn's tool calls and final reasoning appear in its rendered `text`.

        Templates silently skip fields that they do not know. A lost tool call is an error, and lost reasoning is
        counted. The reasoning of earlier turns is not checked, since templates drop it on purpose.
        """
        names = [call["function"]["name"] for message in turn for call in message.get("tool_calls", ())]
        for name, count in Counter(names).items():
            if text.count(name) < count:
                raise RowError(
                    f"field 'tool_calls': the chat template leaves out a call to {name!r}. "
                    "Give each call a message of its own, or set data.chat_template to a template that knows tools."
                )
        if is_last and turn[-1].get("reasoning_content", "").strip() not in text:
            self.counts["have reasoning that the template leaves out"] += 1
