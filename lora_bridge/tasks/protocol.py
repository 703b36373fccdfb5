"""What the loop asks of a kind of training. Every rank makes the same calls and gets the same figures."""

from dataclasses import dataclass
from typing import Protocol

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.engines.protocol import Engine


@dataclass(frozen=True)
class StepResult:
    """`metrics` holds at least loss, grad_norm and tokens. `num_processed` counts unsupervised tokens too."""

    metrics: dict[str, float]
    num_processed: int


class Task(Protocol):
    """Made before the model loads, so that bad data is refused early."""

    # Changes only with what would be trained on.
    fingerprint: str
    # GRPO's KL reference, where that is not the base model. Checkpoints hold it, and set it back after `start`.
    reference: AdapterWeights | None

    def connect(self) -> None:
        """Reaches the servers that it needs. Called before the model loads, and only if there are steps to train."""

    def start(self, engine: Engine) -> None:
        """Called once, before a checkpoint is loaded."""

    def train_step(self, step: int, lr: float) -> StepResult:
        """Draws random numbers from the seed and `step` alone.

        A UserError comes from every rank, and before any update. A `grad_norm` that is not finite was not applied.
        """

    def evaluate(self) -> dict[str, float]:
        """Held-out figures, with names that start with `eval_`; empty without held-out data."""

    def close(self) -> None: ...
