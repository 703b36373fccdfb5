"""A DPO step, and the evaluation of held-out pairs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lora_bridge.data.mixture import load_data
from lora_bridge.data.pairs import PAIR_ROWS, Pair
from lora_bridge.data.sample import Sample, num_shared_tokens
from lora_bridge.engines.base import Engine
from lora_bridge.engines.protocol import TokenScores
from lora_bridge.recipe.schema import Recipe
from lora_bridge.tasks.dpo.learner import PairScore, learn, mean_scores, pair_scores
from lora_bridge.tasks.held_out import score_in_parts
from lora_bridge.tasks.model_limits import check_rows_fit
from lora_bridge.tasks.protocol import StepResult, Task, TaskContext
from lora_bridge.tasks.reference import add_reference


class DpoTask(Task[Pair, PairScore]):
    """Trains on preference pairs, with one update a step. The reference runs on the same model as the adapter."""

    engine: Engine
    _reference: str | None

    def __init__(self, recipe: Recipe, context: TaskContext) -> None:
        super().__init__(recipe, context, load_data(PAIR_ROWS, recipe.data, context.tokenizer, context.stop_token_ids))
        check_rows_fit(context, self.data.train, self.data.eval, longest_sequence=lambda pair: max(map(len, pair)))
        self._held_out_references: list[TokenScores] | None = None

    def start(self, engine: Engine) -> None:
        self.engine = engine
        self._reference = add_reference(engine, self.recipe)
        self.saved_adapters = (self._reference,) if self._reference else ()

    def train_step(self, step: int, lr: float) -> StepResult:
        pairs = self.batch(step)
        samples = [sample for pair in pairs for sample in pair]
        metrics = learn(self.engine, pairs, self._reference, self.recipe.dpo.beta, lr)
        metrics["tokens"] = sum(sample.num_supervised for sample in samples)
        return StepResult(metrics, sum(map(len, samples)))

    def score_held_out(self, rows: Sequence[Pair]) -> list[PairScore]:
        if self._held_out_references is None:  # Neither the rows nor the reference ever change.
            self._held_out_references = score_in_parts(self.engine, rows, "Held-out reference", self._reference)
        scores = score_in_parts(self.engine, rows, "Held-out pairs")
        return pair_scores(scores, self._held_out_references, self.recipe.dpo.beta)

    def held_out_metrics(self, scores: Sequence[PairScore]) -> dict[str, float]:
        return {f"eval_{name}": value for name, value in mean_scores(scores).items() if "logprob" not in name}

    def shorten_rows(self, max_length: int) -> None:
        self.data = replace(self.data, train=self.data.train.map(partial(_around_the_fork, max_length)))


def _around_the_fork(max_length: int, pair: Pair) -> Pair:
    """Returns at most `max_length` tokens of each side, with the first in which they differ among them."""
    start = max(0, num_shared_tokens(pair.chosen.token_ids, pair.rejected.token_ids) - max_length // 2)
    window = slice(start, start + max_length)
    return Pair(*(Sample(side.token_ids[window], np.append(False, side.supervised[window][1:])) for side in pair))
