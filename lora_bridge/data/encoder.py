"""Tokenises rendered text, and turns the spans of characters to supervise into a mask over its tokens."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from lora_bridge.data.escapes import MARK, unescape
from lora_bridge.data.report import Remark
from lora_bridge.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Span = tuple[int, int]
_START, _END = itemgetter(0), itemgetter(1)


class Rendered(NamedTuple):
    """Holds a row as the chat template wrote it, ready to tokenise."""

    text: str  # still with the marks of `escapes`
    spans: Sequence[Span] = ()  # the characters to supervise
    remarks: Sequence[Remark] = ()  # on what the text lacks of its row


class Encoded(NamedTuple):
    """Holds a text's token ids, and a mask that is 1 for each token that overlaps a span."""

    token_ids: list[int]
    mask: bytearray


def special_tokens(tokenizer: "PreTrainedTokenizerBase") -> dict[int, str]:
    """Returns the text of each of the tokenizer's special tokens, by id."""
    return {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}


class Encoder:
    """Tokenises with the Rust tokenizer behind a transformers one, which reports each token's character offsets."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise UserError(
                f"{type(tokenizer).__name__} cannot say which characters a token covers, which the loss mask needs. "
                "Use a model that has a tokenizer.json."
            )
        self._definition = backend.to_str()
        self._special_ids = set(special_tokens(tokenizer))

    def content_hash(self) -> str:
        """Returns a hash of the tokenizer's whole definition, for the cache's key."""
        return hashlib.sha256(self._definition.encode()).hexdigest()

    @cached_property
    def _backend(self) -> Any:
        """Builds a private copy of the tokenizer, so that changing its settings does not affect the caller's."""
        from tokenizers import Tokenizer

        backend = Tokenizer.from_str(self._definition)
        backend.no_padding()
        backend.no_truncation()
        backend.post_processor = None  # It may trim white space from the offsets.
        return backend

    def encode(self, batch: Sequence[Rendered]) -> Iterator[Encoded]:
        plain = [unescape(text) if MARK in text else (text, []) for text, _, _ in batch]
        encodings = self._backend.encode_batch([text for text, _ in plain], add_special_tokens=False)
        for (_, spans, _), (text, marks), encoding in zip(batch, plain, encodings, strict=True):
            ids, offsets = encoding.ids, encoding.offsets
            if marks:
                spans = [(start - bisect_left(marks, start), end - bisect_left(marks, end)) for start, end in spans]
                ids, offsets = self._encode_marked_as_text(
                    text, ids, offsets, [at - count for count, at in enumerate(marks)]
                )
            mask = bytearray(len(ids))
            for start, end in spans:
                first, last = bisect_right(offsets, start, key=_END), bisect_left(offsets, end, key=_START)
                mask[first:last] = b"\1" * (last - first)
            yield Encoded(ids, mask)

    def _encode_marked_as_text(
        self, text: str, ids: list[int], offsets: list[Span], marks: list[int]
    ) -> tuple[list[int], list[Span]]:
        """Replaces the special tokens that came from the row's own text with ordinary tokens.

        `marks` are the positions at which the row's text was escaped, so a special token with no mark inside it came
        from the template. Each stretch between two of those is encoded again if it holds any other special token.
        """
        specials = [index for index, token in enumerate(ids) if token in self._special_ids]
        from_template = [i for i in specials if bisect_right(marks, offsets[i][0]) == bisect_left(marks, offsets[i][1])]
        new_ids: list[int] = []
        new_offsets: list[Span] = []
        for before, after in pairwise([-1, *from_template, len(ids)]):
            stretch_ids, stretch_offsets = ids[before + 1 : after], offsets[before + 1 : after]
            if not self._special_ids.isdisjoint(stretch_ids):
                start, end = stretch_offsets[0][0], stretch_offsets[-1][1]
                self._backend.encode_special_tokens = True
                encoding = self._backend.encode(text[start:end], add_special_tokens=False)
                self._backend.encode_special_tokens = False
                stretch_ids = encoding.ids
                stretch_offsets = [(start + first, start + last) for first, last in encoding.offsets]
            new_ids += stretch_ids + ids[after : after + 1]
            new_offsets += stretch_offsets + offsets[after : after + 1]
        return new_ids, new_offsets
