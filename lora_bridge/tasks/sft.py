"""Supervised fine-tuning: the mean negative log-likelihood of a step's supervised tokens."""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.console import log
from lora_bridge.data.order import batch_indices
from lora_bridge.data.sft import load_sft_data
from lora_bridge.engines.protocol import Engine, ModelSource, TokenScores
from lora_bridge.recipe.schema import Recipe
from lora_bridge.sampling.protocol import Decoding, Request
from lora_bridge.tasks.protocol import StepResult
from lora_bridge.tasks.samplers import copy_shortfall, local_sampler

_EVAL_ROWS_AT_ONCE = 1024
_ANSWER_TOKENS = 48
_SHOWN_PROMPT_CHARACTERS = 300


class SftTask:
    reference: AdapterWeights | None = None
    engine: Engine

    def __init__(self, recipe: Recipe, source: ModelSource, tokenizer: Any, stop_token_ids: Collection[int]) -> None:
        self.recipe, self.source, self.tokenizer, self.stop_token_ids = recipe, source, tokenizer, stop_token_ids
        self.is_trained = False
        self.data = load_sft_data(recipe.data, tokenizer, stop_token_ids=stop_token_ids)
        self.fingerprint = self.data.train.fingerprint
        log(f"Training data: {self.data.train.summary()}")
        if self.data.eval is not None:
            log(f"Held-out data: {self.data.eval.summary()}")

    def connect(self) -> None:
        pass

    def start(self, engine: Engine) -> None:
        self.engine = engine
        self._show_answer("before training", with_prompt=True)

    def train_step(self, step: int, lr: float) -> StepResult:
        train, rows = self.recipe.train, self.data.train
        indices = batch_indices(len(rows), train.batch_size, step, seed=train.seed, shuffle=self.recipe.data.shuffle)
        samples = [rows[index] for index in indices]
        num_tokens = sum(sample.num_supervised for sample in samples)
        scores = self.engine.accumulate(samples, lambda _, logprobs: -logprobs.sum() / num_tokens)
        metrics = {"loss": _total_loss(scores) / num_tokens, "grad_norm": self.engine.step(lr), "tokens": num_tokens}
        self.is_trained = step == train.steps
        return StepResult(metrics, sum(map(len, samples)))

    def evaluate(self) -> dict[str, float]:
        if self.is_trained:  # The loop evaluates after the last step, outside that step's time.
            self._show_answer("after training", with_prompt=False)
        rows = self.data.eval
        if rows is None:
            return {}
        total, num_tokens = 0.0, 0
        for start in range(0, len(rows), _EVAL_ROWS_AT_ONCE):
            samples = [rows[index] for index in range(start, min(start + _EVAL_ROWS_AT_ONCE, len(rows)))]
            total += _total_loss(self.engine.score(samples))
            num_tokens += sum(sample.num_supervised for sample in samples)
        return {"eval_loss": total / num_tokens}

    def close(self) -> None:
        pass

    def _show_answer(self, when: str, *, with_prompt: bool) -> None:
        if not self.recipe.log.sample_answer:
            return
        if shortfall := copy_shortfall(self.engine, self.source):
            log(f"No sample answer {when}. {shortfall}")
            return
        sample = (self.data.eval or self.data.train)[0]
        prompt = sample.token_ids[: sample.supervised.argmax()]
        sampler = local_sampler(self.engine, self.source, batch_size=1)
        sampler.update(self.engine.weights)
        decoding = Decoding(_ANSWER_TOKENS, frozenset(self.stop_token_ids), temperature=0)
        ((answer,),) = sampler.sample([Request(prompt, seeds=[0])], decoding)
        if with_prompt:
            log(f"{'Held-out' if self.data.eval else 'Training'} prompt: {self._one_line(prompt, keep_end=True)}")
        log(f"Answer {when}: {self._one_line(answer.token_ids)}{' ...' if answer.truncated else ''}")

    def _one_line(self, token_ids: Any, *, keep_end: bool = False) -> str:
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        pieces = groupby(token_ids.tolist(), special.__contains__)
        plain = [list(piece) for is_special, piece in pieces if not is_special]
        text = " ".join(" ".join(self.tokenizer.decode(p, clean_up_tokenization_spaces=False) for p in plain).split())
        is_cut = keep_end and len(text) > _SHOWN_PROMPT_CHARACTERS
        return f"... {text[-_SHOWN_PROMPT_CHARACTERS:]}" if is_cut else text


def _total_loss(scores: Sequence[TokenScores]) -> float:
    return -sum(float(score.logprobs.double().sum()) for score in scores)
