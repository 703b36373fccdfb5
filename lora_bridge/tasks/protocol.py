"""What a task provides: a definition that needs no torch, and an object that trains one step at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from lora_bridge.data.row_type import RowType
    from lora_bridge.distributed import World
    from lora_bridge.engines.base import Engine
    from lora_bridge.engines.protocol import ModelSource
    from lora_bridge.recipe.schema import Recipe

# Changes to a recipe: for each section, the keys to set.
Overrides = dict[str, dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class TaskDefinition:
    """All that is known of a task before torch is imported."""

    # Imports the task's class and makes an instance.
    build: Callable[[Recipe, TaskContext], Task]
    # The kind of row that it trains on.
    row_type: RowType[Any, Any]
    # Returns what a rehearsal must change for this task, given a recipe that is already for the miniature model.
    miniature: Callable[[Recipe], Overrides]
    # The recipe sections that it reads, besides those that every task does.
    sections: tuple[str, ...] = ()
    # Raises UserError for settings that contradict each other.
    check: Callable[[Recipe], None] = lambda recipe: None
    # Given the metrics of one or more steps, says why none of them taught the adapter anything useful, or returns None.
    stall_reason: Callable[[Recipe, Sequence[Mapping[str, float]]], str | None] = lambda recipe, steps: None

    def rollout_backend(self, recipe: Recipe) -> str | None:
        """Returns where the task's steps sample, or None if they do not. Memory planning depends on it."""
        return recipe.rollout.backend if "rollout" in self.sections else None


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


class Task(ABC):
    """One kind of training. Every rank makes the same calls and gets the same metrics.

    It is made before the model loads, so that bad data is refused early.
    """

    # A hash of the training data, by which a resumed run is recognised.
    fingerprint: str
    # A hash of the columns that the user's own code reads, such as a reward function, if there is any.
    fields_fingerprint: str | None = None
    # The adapters that the task adds to the engine in `start`, and that checkpoints hold beside the trained one.
    saved_adapters: tuple[str, ...] = ()

    def connect(self) -> None:  # noqa: B027 (optional)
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
    def evaluate(self) -> dict[str, float]:
        """Returns held-out metrics, with names that start with `eval_`. Without held-out data there are none."""

    def interrupt_on(self, stop_signal: Callable[[], int]) -> None:  # noqa: B027 (optional)
        """Takes a function that returns the number of a signal that has asked the run to stop, or 0.

        A step or an evaluation that is waiting for a server may then raise Interrupted, before any update.
        """

    def shorten_rows(self, max_length: int) -> None:  # noqa: B027 (optional)
        """Cuts the training rows to `max_length` for a rehearsal.

        Override it if truncating to `data.max_length`, which keeps a row's start, could leave nothing to train on.
        """

    def close(self) -> None:  # noqa: B027 (optional)
        """Ends the processes and connections that the task started."""
