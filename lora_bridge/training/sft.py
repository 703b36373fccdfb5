"""Supervised fine-tuning: the mean negative log-likelihood of a step's supervised tokens."""

from collections.abc import Collection, Sequence
from typing import Any

from lora_bridge.data.order import batch_indices
from lora_bridge.data.sft import load_sft_data
from lora_bridge.engines.protocol import Engine, TokenScores
from lora_bridge.recipe.schema import Recipe
from lora_bridge.training.console import say
from lora_bridge.training.task import StepResult

_EVAL_ROWS_AT_ONCE = 1024


class SftTask:
    engine: Engine

    def __init__(self, recipe: Recipe, tokenizer: Any, stop_token_ids: Collection[int]) -> None:
        self.recipe, self.tokenizer, self.stop_token_ids = recipe, tokenizer, stop_token_ids
        self.data = load_sft_data(recipe.data, tokenizer, stop_token_ids=stop_token_ids)
        self.fingerprint = self.data.train.fingerprint
        say(f"Training data: {self.data.train.summary()}")
        if self.data.eval is not None:
            say(f"Held-out data: {self.data.eval.summary()}")

    def start(self, engine: Engine) -> None:
        self.engine = engine

    def train_step(self, step: int, lr: float) -> StepResult:
        train, rows = self.recipe.train, self.data.train
        indices = batch_indices(len(rows), train.batch_size, step, seed=train.seed, shuffle=self.recipe.data.shuffle)
        samples = [rows[index] for index in indices]
        num_tokens = sum(sample.num_supervised for sample in samples)
        scores = self.engine.accumulate(samples, lambda _, logprobs: -logprobs.sum() / num_tokens)
        metrics = {"loss": _total_loss(scores) / num_tokens, "grad_norm": self.engine.step(lr), "tokens": num_tokens}
        return StepResult(metrics, sum(map(len, samples)))

    def evaluate(self) -> dict[str, float]:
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


def _total_loss(scores: Sequence[TokenScores]) -> float:
    return -sum(float(score.logprobs.double().sum()) for score in scores)
