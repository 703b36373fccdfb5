"""What a task provides: a definition that needs no torch, and an object that trains one step at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from lora_bridge.console import log

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from lora_bridge.data.mixture import Data
    from lora_bridge.data.row_type import RowType
    from lora_bridge.distributed import World
    from lora_bridge.engines.base import Engine
    from lora_bridge.engines.protocol import ModelSource
    from lora_bridge.recipe.schema import Recipe
    from lora_bridge.recipe.workload import Workload

# Changes to a recipe: for each section, the keys to set.
Overrides = dict[str, dict[str, Any]]
# What a task's row type makes of a row, and what the task measures on a held-out one.
Row = TypeVar("Row")
Score = TypeVar("Score")


@dataclass(frozen=True, kw_only=True)
class TaskDefinition:
    """All that is known of a task before torch is imported."""

    # Imports the task's class and makes an instance.
    build: Callable[[Recipe, TaskContext], Task[Any, Any]]
    # Returns the kind of row that it trains on.
    row_type: Callable[[Recipe], RowType[Any, Any]]
    # Returns the size of its largest step, and where it samples, for the memory estimate.
    workload: Callable[[Recipe], Workload]
    # Returns what a rehearsal must change for this task, given a recipe that is already for the miniature model.
    miniature: Callable[[Recipe], Overrides]
    # The recipe sections that it reads, besides those that every task does.
    sections: tuple[str, ...] = ()
    # Raises UserError for settings that contradict each other.
    check: Callable[[Recipe], None] = lambda recipe: None
    # Given the metrics of one or more steps, says why none of them taught the adapter anything useful, or returns None.
    stall_reason: Callable[[Recipe, Sequence[Mapping[str, float]]], str | None] = lambda recipe, steps: None
    # The held-out metric by which one adapter is better than another, and the recipe keys that change what it measures.
    best_metric: str = "eval_loss"
    higher_is_better: bool = False
    best_metric_keys: tuple[str, ...] = ()

    def rollout_backend(self, recipe: Recipe) -> str | None:
        """Returns where the task's steps sample, or None if they do not."""
        return self.workload(recipe).rollout_backend


@dataclass(frozen=True)
class TaskContext:
    """What the trainer gives a task besides the recipe. `log_samples` appends records to the run's samples.jsonl."""

    source: ModelSource
    tokenizer: PreTrainedTokenizerBase
    stop_token_ids: frozenset[int]
    world: World
    log_samples: Callable[[Sequence[Mapping[str, Any]]], None]


@dataclass(frozen=True)
class StepResult:
    """What a step reports. `metrics` has at least loss, grad_norm and tokens; `num_processed` counts all tokens."""

    metrics: dict[str, float]
    num_processed: int


class Task(ABC, Generic[Row, Score]):
    """One kind of training. Every rank makes the same calls and gets the same metrics.

    It is made before the model loads, so that bad data is refused early. A task that takes its rows from `batch` gets
    mixtures, epochs, metrics by source and `train.keep_best` with no code of its own.
    """

    # A hash of the columns that the user's own code reads, such as a reward function, if there is any.
    fields_fingerprint: str | None = None
    # The adapters that the task adds to the engine in `start`, and that checkpoints hold beside the trained one.
    saved_adapters: tuple[str, ...] = ()
    # The steps behind the adapter that `evaluate` measures. The training loop sets it.
    steps_done = 0

    def __init__(self, recipe: Recipe, context: TaskContext, data: Data[Row]) -> None:
        self.recipe = recipe
        self.context = context
        self.data = data
        self.num_steps = recipe.train.num_steps(data.train.rows_per_epoch)
        log(data.summary())

    def batch(self, step: int) -> list[Row]:
        """Returns the training rows of `step`, which depend on the recipe and the data alone."""
        return [self.data.train.splits[name][index] for name, index in self._places(step)]

    def spare_rows(self, count: int, step: int, attempt: int) -> list[Row]:
        """Returns up to a batch of further rows for `step`, drawn at random, so that later steps keep their own."""
        train = self.recipe.train
        places = self.data.train.places(train.batch_size, step, seed=train.seed + (attempt << 64), shuffle=True)
        return [self.data.train.splits[name][index] for name, index in places[:count]]

    def source_shares(self, step: int) -> dict[str, float]:
        """Returns `share/SOURCE`, the fraction of the step's rows, for each source of a mixture."""
        if not self.data.is_mixed:
            return {}
        counts = Counter(name for name, _ in self._places(step))
        return {f"share/{name}": counts[name] / counts.total() for name in self.data.train.splits}

    def evaluate(self) -> dict[str, float]:
        """Returns the metrics of all held-out rows and, in a mixture, of each source's as `eval_loss/SOURCE` and so on.

        It needs `start`, but no training. Without held-out data there are no metrics.
        """
        rows = self.data.eval
        if rows is None:
            return {}
        scores = self.score_held_out(rows)
        metrics = self.held_out_metrics(scores)
        for source, span in rows.slices().items() if self.data.is_mixed else ():
            metrics |= {f"{name}/{source}": value for name, value in self.held_out_metrics(scores[span]).items()}
        return metrics

    def _places(self, step: int) -> list[tuple[str, int]]:
        train = self.recipe.train
        return self.data.train.places(train.batch_size, step, seed=train.seed, shuffle=self.recipe.data.shuffle)

    def connect(self) -> None:
        """Reaches the servers that it needs. Called before the model loads, and only if there are steps to train."""

    @abstractmethod
    def start(self, engine: Engine) -> None:
        """Takes the engine, whose default adapter is the one to train. Called once, before a checkpoint is loaded."""

    @abstractmethod
    def train_step(self, step: int, lr: float) -> StepResult:
        """Trains one step, with random numbers that depend on the seed and `step` alone.

        A UserError must come from every rank, and before any update. A `grad_norm` that is not finite was not applied.
        """

    @abstractmethod
    def score_held_out(self, rows: Sequence[Row]) -> list[Score]:
        """Measures the adapter on each of the held-out rows."""

    @abstractmethod
    def held_out_metrics(self, scores: Sequence[Score]) -> dict[str, float]:
        """Sums up the scores of some rows, as metrics with names that start with `eval_`."""

    def finish(self) -> None:
        """Shows what was learnt. Called once the run's last step is saved."""

    def interrupt_on(self, stop_signal: Callable[[], int]) -> None:
        """Takes a function that returns the number of a signal that has asked the run to stop, or 0.

        A step or an evaluation that is sampling or waiting for a server may then raise Interrupted, before any update.
        """

    def shorten_rows(self, max_length: int) -> None:
        """Cuts the training rows to `max_length` for a rehearsal.

        Override it if truncating to `data.max_length`, which keeps a row's start, could leave nothing to train on.
        """

    def close(self) -> None:
        """Ends the processes and connections that the task started."""
