"""Renders conversations with the model's chat template, or as plain text where it has none."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

from lora_bridge.data.cells import check_unicode
from lora_bridge.data.coverage import MESSAGE_KEY, TOOL_CALL, Coverage, Piece, TextSearch, mentions
from lora_bridge.data.encoder import Rendered, Span, special_tokens
from lora_bridge.data.escapes import Escaper
from lora_bridge.data.fitting import Fitter
from lora_bridge.data.messages import INSTRUCTION_ROLES, Conversation, Message
from lora_bridge.data.report import Remark, Unused
from lora_bridge.data.rows import RowError
from lora_bridge.data.template_source import DEFAULT_TODAY, read_template_file, with_fixed_date
from lora_bridge.data.turns import TurnFinder
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MAX_VARIANTS = 64
# A longer variable is content, such as a persona, and not a switch that could change how turns are marked.
_MAX_SWITCH_CHARS = 16
_UNUSED_KEYS = "unused message keys"
_RESERVED_ARGS = {
    *("conversation", "conversations", "messages", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "return_dict", "return_assistant_tokens_mask", "sanitize_control_tokens"),
}


class _Variant:
    """Holds the coverage, turn finder and escaper for one setting of the template's switches, which rows can set."""

    def __init__(self, coverage: Coverage, find_turns: Callable[[], TurnFinder], special: list[str]) -> None:
        self.coverage = coverage
        self._find_turns = find_turns
        self._special = special

    @cached_property
    def turn_finder(self) -> TurnFinder:
        return self._find_turns()

    @cached_property
    def escaper(self) -> Escaper:
        # A string that holds a special token is broken along with it.
        plain = [text for text in self.turn_finder.reserved if not any(token in text for token in self._special)]
        return Escaper([*self._special, *plain])


class Template:
    """Renders rows to text, and finds the spans of that text that the loss covers.

    Each result carries remarks for the data summary: the parts of the row that the template left out, or wrote in a way
    that the row's author may not expect.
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
            name: with_fixed_date(text, self._args.get("today", DEFAULT_TODAY))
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
        self._source_text = "".join(self._sources.values())
        self._fitter = Fitter(self._render)
        self._variant = lru_cache(_MAX_VARIANTS)(self._new_variant)

    def identity(self) -> list[Any]:
        """Returns all that rendering depends on besides the recipe and the vocabulary, for the cache's key."""
        return [self._sources, self._stops, self._tokenizer.special_tokens_map, self._start_of_text]

    def turn_end_ids(self) -> set[int]:
        """Returns the tokens with which the template ends the assistant's last turn. A model's config may omit them."""
        with suppress(UserError):  # Sampling can use a template that renders prompts only.
            if self._sources:
                return set(self._tokenizer.convert_tokens_to_ids(list(self._variant(()).turn_finder.stops)))
        return set()

    @cached_property
    def _start_of_text(self) -> str:
        """Returns the BOS token if the tokenizer starts every text with one, and "" otherwise."""
        bos_id = self._tokenizer.bos_token_id
        return self._tokenizer.bos_token if self._tokenizer.encode("a")[:1] == [bos_id] else ""

    def _new_variant(self, switches: tuple[tuple[str, Any], ...]) -> _Variant:
        render = partial(self._render, variables=dict(switches))
        coverage = Coverage(render if self._sources else _contents, self._source_text)
        return _Variant(coverage, partial(TurnFinder, render, self._added, self._special, self._stops), self._special)

    def _variant_for(self, conversation: Conversation) -> _Variant:
        if not conversation.variables:
            return self._variant(())
        if reserved := _RESERVED_ARGS & conversation.variables.keys():
            raise RowError(f"field 'chat_template_kwargs' cannot set {min(reserved)!r}. Remove it.")
        return self._variant(tuple(item for item in conversation.variables.items() if _is_switch(item[1])))

    def _render(
        self,
        messages: list[Message],
        add_generation_prompt: bool,
        tools: list[Any] | None = None,
        variables: dict[str, Any] | None = None,
    ) -> str:
        source = self._sources.get("tool_use" if tools else "default", self._sources["default"])
        args = self._args | (variables or {}) | ({"tools": tools} if tools else {})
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

    def _escape(self, escaper: Escaper, value: Any, remarks: list[Remark]) -> Any:
        escaped = escaper.escape(value)
        if escaped != value and self._plain_escaper.escape(value) != value:
            remarks.append("spell a special token, which stays text")
        return escaped

    def _plain_parts(self, conversation: Conversation, roles: list[str], remarks: list[Remark]) -> list[str]:
        """Returns the text of each message, for a model without a chat template.

        The messages must have exactly these `roles`. A system message before them is joined to the first text.
        """
        found = ["system" if m["role"] in INSTRUCTION_ROLES else m["role"] for m in conversation.messages]
        if found not in (roles, ["system", *roles]) or conversation.tools or "tool_calls" in conversation.messages[-1]:
            raise RowError("this conversation needs a chat template, and the model has none. Set data.chat_template.")
        messages = self._escape(self._plain_escaper, conversation.messages, remarks)
        self._check(conversation, _contents(messages), messages, None, remarks, is_prompt=True)
        texts = [message["content"] for message in messages]
        if found != roles:
            texts[:2] = ["\n\n".join(texts[:2])]
        if not (texts[0][-1:].isspace() or "".join(texts[1:])[:1].isspace()):
            texts[0] += "\n"
        return texts

    def _plain(self, prompt: str, answer: str, trained: bool, remarks: list[Remark]) -> Rendered:
        if self._tokenizer.eos_token is None:
            raise UserError("The tokenizer has no eos_token to end a text with. Set one in its tokenizer_config.json.")
        prompt = self._start_of_text + prompt
        text = prompt + answer + self._tokenizer.eos_token
        return Rendered(text, [(len(prompt), len(text))] if trained else [], remarks)

    def render_prompt(self, conversation: Conversation) -> Rendered:
        """Renders a conversation up to the point where the assistant starts to answer."""
        remarks: list[Remark] = []
        if not self._sources:
            return Rendered(self._start_of_text + self._plain_parts(conversation, ["user"], remarks)[0], (), remarks)
        self._variant_for(conversation)  # Refuses a reserved variable before the template gets it.
        fitted, _ = self._fitter.fit(conversation, remarks)
        parts = [fitted, conversation.tools, conversation.variables]
        messages, tools, variables = self._escape(self._plain_escaper, parts, remarks)
        text = self._render(messages, True, tools, variables)
        self._check(conversation, text, messages, tools, remarks, is_prompt=True)
        return Rendered(text, (), remarks)

    def render_example(self, example: Conversation | str) -> Rendered:
        """Renders a whole conversation or a plain text, with the spans that the loss covers."""
        remarks: list[Remark] = []
        if isinstance(example, str):
            return self._plain("", self._escape(self._plain_escaper, example, remarks), bool(example.strip()), remarks)
        if not any(example.trained):
            return Rendered("")
        if not self._sources:
            prompt, answer = self._plain_parts(example, ["user", "assistant"], remarks)
            return self._plain(prompt, answer, True, remarks)
        variant = self._variant_for(example)
        fitted, trained = self._fitter.fit(example, remarks)
        messages, tools, variables = self._escape(variant.escaper, [fitted, example.tools, example.variables], remarks)
        render = partial(self._render, tools=tools, variables=variables)
        text = render(messages, False)
        for piece in self._check(example, text, messages, tools, remarks, is_prompt=False):
            if piece.kind == TOOL_CALL and trained[piece.place]:
                raise RowError(
                    f"field 'tool_calls': the chat template leaves out a call to {piece.value!r}. "
                    "Give the call a message with no text, or set data.chat_template to a template that knows tools."
                )
        spans = []
        for indices, span in variant.turn_finder.find(text, messages, render):
            if any(trained[index] for index in indices):
                spans.append(span)
                if any(messages[index]["content"] and not trained[index] for index in indices):
                    remarks.append("have an unsupervised message that the template joins to a supervised one")
        return self._with_stop(text, spans, variant.turn_finder, "tool_calls" in messages[-1], remarks)

    def _with_stop(
        self, text: str, spans: list[Span], turn_finder: TurnFinder, after_call: bool, remarks: list[Remark]
    ) -> Rendered:
        """Adds a stop token to a last turn that the template leaves open, or the model would not learn to stop."""
        start, end = spans[-1]
        if not turn_finder.is_closed(text[start:end]):
            stop = turn_finder.missing_stop(after_call=after_call) or self._tokenizer.eos_token
            if stop and end == len(text):
                return Rendered(text + stop, [*spans[:-1], (start, end + len(stop))], remarks)
            remarks.append("get no stop token from the template")
        return Rendered(text, spans, remarks)

    def _check(
        self,
        conversation: Conversation,
        text: str,
        messages: list[Message],
        tools: list[Any] | None,
        remarks: list[Remark],
        *,
        is_prompt: bool,
    ) -> list[Piece]:
        """Adds a remark for each part of the conversation that `text` lacks, and returns the missing pieces."""
        pieces = self._variant_for(conversation).coverage.left_out(text, messages, tools, is_prompt)
        for piece in pieces:
            is_key = piece.kind == MESSAGE_KEY
            remarks.append(
                Unused(_UNUSED_KEYS, piece.key) if is_key else f"have {piece.kind} that the template leaves out"
            )
        remarks += [Unused(_UNUSED_KEYS, key) for key in conversation.unused_keys]
        remarks += conversation.guesses
        for name, value in conversation.variables.items():
            is_kept = _is_switch(value) or TextSearch(text).has_all(self._plain_escaper.escape(value), is_schema=True)
            if not (is_kept and mentions(self._source_text, name)):
                remarks.append(Unused("unused template variables", name))
        return pieces


def _is_switch(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _MAX_SWITCH_CHARS)


def _contents(messages: list[Message], add_generation_prompt: bool = False, tools: list[Any] | None = None) -> str:
    """Joins the messages' texts, which is all that is kept of them when the model has no chat template."""
    return "\n".join(message["content"] for message in messages)
