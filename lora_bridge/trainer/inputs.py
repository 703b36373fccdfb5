"""Turns what a user passes to `LoraTrainer` (text, chat messages, token ids) into checked prompts and samples."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lora_bridge.data.encoder import Encoder
from lora_bridge.data.prompts import PROMPT_ROWS
from lora_bridge.data.row_type import RowType
from lora_bridge.data.sample import Sample
from lora_bridge.data.sft import SFT_ROWS
from lora_bridge.data.template import Template
from lora_bridge.engines.protocol import LossItem, samples_of
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import ColumnsSection, DataSection
from lora_bridge.terminal import printable

Messages = Sequence[Mapping[str, Any]]
TokenIds = Sequence[int] | NDArray[np.integer] | torch.Tensor
Content = str | Messages | TokenIds


class Inputs:
    """Renders text as a recipe's data rows are rendered, so that a loop of one's own trains on the same tokens."""

    def __init__(
        self, data: DataSection, tokenizer: PreTrainedTokenizerBase, stop_token_ids: Collection[int], vocab_size: int
    ) -> None:
        self._data = data
        self._tokenizer = tokenizer
        self._template = Template(data, tokenizer, stop_token_ids)
        self._vocab_size = vocab_size

    def prompt(self, prompt: Content) -> NDArray[np.int64]:
        """Returns the tokens that the model continues. For text or messages they end with the generation prompt."""
        if not _is_text(prompt):
            return self._token_ids(prompt, "A prompt")
        if not isinstance(prompt, str) and prompt[-1].get("role") == "assistant":  # type: ignore[union-attr]
            raise UserError("A prompt ends with the assistant's message. End it with the message to be answered.")
        return self._render(PROMPT_ROWS, {"prompt": prompt})[0]

    def sample(self, prompt: Content, completion: Content | None) -> Sample:
        """Returns a sample that supervises `completion` or, without one, the assistant's messages in `prompt`."""
        if completion is not None and not _is_text(completion):
            prompt_ids = self.prompt(prompt)
            token_ids = np.concatenate([prompt_ids, self._token_ids(completion, "A completion")])
            return Sample(token_ids, np.arange(len(token_ids)) >= len(prompt_ids))
        if not _is_text(prompt):
            raise UserError("A prompt of token ids needs a completion of token ids.")
        if completion is None and isinstance(prompt, str):
            raise UserError("A prompt of text needs a completion. Or pass messages that include the assistant's.")
        row = {"messages": prompt} if completion is None else {"prompt": prompt, "completion": completion}
        token_ids, supervised = self._render(SFT_ROWS, row)
        supervised[:1] = False  # Nothing predicts the first token.
        if not supervised.any():
            raise UserError("There is nothing to train on: give a completion, or an assistant's message, with text.")
        return Sample(token_ids, supervised)

    def checked(self, items: Sequence[LossItem], *, allow_groups: bool) -> list[LossItem]:
        """Returns `items` with NumPy arrays of the types that engines take, or says which sample is wrong and how."""
        if not isinstance(items, Sequence) or not items:
            raise UserError("Pass a list with at least one Sample.")
        result: list[LossItem] = []
        for index, item in enumerate(items):
            if allow_groups and isinstance(item, list | tuple) and item:
                result.append([self._checked(s, f"samples[{index}][{place}]") for place, s in enumerate(item)])
            else:
                result.append(self._checked(item, f"samples[{index}]"))
        if len({sample.routes is None for item in result for sample in samples_of(item)}) > 1:
            raise UserError("Some of the samples have routes and some have none. Pass them in separate calls.")
        return result

    def _checked(self, sample: object, name: str) -> Sample:
        if not isinstance(sample, Sample):
            raise UserError(
                f"{name} is a {type(sample).__name__}, not a Sample. Make one with the trainer's make_sample, or take "
                "a generation's `.sample`."
            )
        token_ids = self._token_ids(sample.token_ids, f"{name}.token_ids")
        supervised = _as_array(sample.supervised)
        if supervised.shape != token_ids.shape or not np.isin(supervised, (0, 1)).all():
            raise UserError(f"{name}.supervised must have one bool for each of its {len(token_ids)} tokens.")
        if supervised[0]:
            raise UserError(f"{name} supervises its first token, which nothing predicts. Set supervised[0] to False.")
        if not supervised.any():
            raise UserError(f"{name} supervises no token. Leave it out.")
        if sample.routes is not None and len(sample.routes) != len(token_ids) - 1:
            raise UserError(f"{name}.routes must have an entry for each token but the last. Set it to None.")
        return Sample(token_ids, supervised.astype(bool), sample.routes)

    def _token_ids(self, values: object, name: str) -> NDArray[np.int64]:
        token_ids = _as_array(values)
        if token_ids.ndim != 1 or not len(token_ids) or token_ids.dtype.kind not in "iu":
            raise UserError(f"{name} is neither text, nor chat messages, nor a flat list of one or more token ids.")
        if len(outside := token_ids[(token_ids < 0) | (token_ids >= self._vocab_size)]):
            raise UserError(f"{name} has the token id {outside[0]}, and the model's are 0 to {self._vocab_size - 1}.")
        return token_ids.astype(np.int64)

    def _render(self, row_type: RowType[Any, Any], row: dict[str, Any]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        row = {key: value if isinstance(value, str) else list(map(dict, value)) for key, value in row.items()}
        # The recipe's own data.columns name the columns of its files, not these.
        example = row_type.parse(row, row_type.find_columns(tuple(row), ColumnsSection()), self._data)
        (rendered,) = row_type.render(self._template, example)
        for remark in rendered.remarks:
            text = f"These messages {remark}." if isinstance(remark, str) else f"{remark.kind}: {remark.name!r}"
            warnings.warn(printable(text), stacklevel=4)
        ((token_ids, mask),) = self._encoder.encode([rendered])
        return np.array(token_ids, np.int64), np.array(list(mask), bool)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._tokenizer)


def _is_text(content: object) -> bool:
    """Returns whether `content` is a string or chat messages, and so needs the chat template."""
    if isinstance(content, list | tuple):
        return bool(content) and all(isinstance(message, Mapping) for message in content)
    return isinstance(content, str)


def _as_array(values: object) -> NDArray[Any]:
    try:
        return np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
    except ValueError:  # Lists of unequal lengths. The caller's check of the shape reports it.
        return np.empty((0, 0))
