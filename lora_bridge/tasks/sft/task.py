"""An SFT step, its held-out loss, and the sample answer that a run can show before and after training."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lora_bridge.console import log
from lora_bridge.data.sample import Sample
from lora_bridge.data.sft import load_sft_data
from lora_bridge.engines.base import Engine
from lora_bridge.engines.protocol import Loss, TokenScores
from lora_bridge.recipe.schema import Recipe
from lora_bridge.sampling.protocol import Decoding, Request
from lora_bridge.tasks.held_out import score_in_parts
from lora_bridge.tasks.model_limits import check_rows_fit
from lora_bridge.tasks.protocol import StepResult, Task, TaskContext
from lora_bridge.tasks.stop_tokens import warn_of_untrained_stops

_ANSWER_TOKENS = 48
_ROWS_CHECKED_FOR_STOPS = 100
_SHOWN_PROMPT_CHARACTERS = 300


def cross_entropy(samples: Sequence[Sample]) -> Loss:
    """Returns the loss that is the mean negative log-likelihood of all the supervised tokens of `samples`."""
    num_tokens = sum(sample.num_supervised for sample in samples)
    return lambda _, logprobs: -logprobs.sum() / num_tokens


class _RowLoss(NamedTuple):
    total: float
    num_tokens: int


class SftTask(Task[Sample, _RowLoss]):
    """Trains on the supervised tokens of the data's rows, with one update a step."""

    engine: Engine

    def __init__(self, recipe: Recipe, context: TaskContext) -> None:
        self.tokenizer = context.tokenizer
        self.stop_token_ids = context.stop_token_ids
        super().__init__(
            recipe, context, load_sft_data(recipe.data, self.tokenizer, stop_token_ids=self.stop_token_ids)
        )
        check_rows_fit(context, self.data.train, self.data.eval)

    def start(self, engine: Engine) -> None:
        self.engine = engine
        rows = [row for split in self.data.train.splits.values() for row in split[:_ROWS_CHECKED_FOR_STOPS]]
        learnt = {token for row in rows for token in row.token_ids[row.supervised].tolist()}
        warn_of_untrained_stops(self.context, engine, learnt & self.stop_token_ids)
        self._show_answer("before training", with_prompt=True)

    def train_step(self, step: int, lr: float) -> StepResult:
        samples = self.batch(step)
        num_tokens = sum(sample.num_supervised for sample in samples)
        scores = self.engine.forward_backward(samples, cross_entropy(samples)).scores
        grad_norm = self.engine.optim_step(lr)
        metrics = {"loss": _total_loss(scores) / num_tokens, "grad_norm": grad_norm, "tokens": num_tokens}
        return StepResult(metrics, sum(map(len, samples)))

    def score_held_out(self, rows: Sequence[Sample]) -> list[_RowLoss]:
        scores = score_in_parts(self.engine, rows, "Held-out loss")
        return [_RowLoss(_total_loss([score]), len(score.logprobs)) for score in scores]

    def held_out_metrics(self, scores: Sequence[_RowLoss]) -> dict[str, float]:
        return {"eval_loss": sum(row.total for row in scores) / sum(row.num_tokens for row in scores)}

    def finish(self) -> None:
        self._show_answer("after training", with_prompt=False)

    def shorten_rows(self, max_length: int) -> None:
        self.data = replace(self.data, train=self.data.train.map(partial(_last_window, max_length)))

    def _show_answer(self, when: str, *, with_prompt: bool) -> None:
        if not self.recipe.log.sample_answer:
            return
        if reason := self.engine.sampling_unsupported_reason():
            log(f"No sample answer {when}. {reason}")
            return
        sample = (self.data.eval or self.data.train)[0]
        prompt = sample.token_ids[: sample.supervised.argmax()]
        decoding = Decoding(_ANSWER_TOKENS, self.stop_token_ids, temperature=0)
        ((answer,),) = self.engine.sample([Request(prompt, seeds=[0])], decoding)
        self.engine.release_sampler()
        if with_prompt:
            log(f"{'Held-out' if self.data.eval else 'Training'} prompt: {self._one_line(prompt, keep_end=True)}")
        log(f"Answer {when}: {self._one_line(answer.token_ids)}{' ...' if answer.truncated else ''}")

    def _one_line(self, token_ids: NDArray[np.integer], *, keep_end: bool = False) -> str:
        """Decodes tokens for display, without special tokens or line breaks."""
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        pieces = groupby(token_ids.tolist(), special.__contains__)
        plain = [list(piece) for is_special, piece in pieces if not is_special]
        text = " ".join(" ".join(self.tokenizer.decode(p, clean_up_tokenization_spaces=False) for p in plain).split())
        is_cut = keep_end and len(text) > _SHOWN_PROMPT_CHARACTERS
        return f"... {text[-_SHOWN_PROMPT_CHARACTERS:]}" if is_cut else text


def _last_window(max_length: int, sample: Sample) -> Sample:
    """Returns at most `max_length` tokens of `sample`, with its last supervised token among them."""
    end = max(max_length, len(sample) - int(sample.supervised[::-1].argmax()))
    supervised = sample.supervised[end - max_length : end].copy()
    supervised[0] = False
    return Sample(sample.token_ids[end - max_length : end], supervised)


def _total_loss(scores: Sequence[TokenScores]) -> float:
    return -sum(float(score.logprobs.double().sum()) for score in scores)
