"""What the loop asks of a kind of training. Every rank makes the same calls and gets the same figures."""

from dataclasses import dataclass
from typing import Protocol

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

    def start(self, engine: Engine) -> None:
        """Called once, while the adapter still has its initial values."""

    def train_step(self, step: int, lr: float) -> StepResult: ...

    def evaluate(self) -> dict[str, float]:
        """Held-out figures, with names that start with `eval_`; empty without held-out data."""

    def close(self) -> None: ...
