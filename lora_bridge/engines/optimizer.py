"""What an engine needs of one adapter's optimizer, and the update rule that both engines share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from lora_bridge.engines.protocol import EngineSettings


class AdapterOptimizer(ABC):
    """One adapter's gradients and AdamW state. Every rank makes the same calls."""

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.num_updates = 0
        self.has_gradients = False

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Adds the backward passes inside it to the pending gradients. An error drops all of those."""
        keep = self.has_gradients
        self.has_gradients = False
        with self._backward_passes(keep):
            yield
        self.has_gradients = True

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clips and applies the pending gradients, and returns their norm before clipping.

        If that norm is not finite, the gradients are dropped and nothing is updated.
        """
        self.has_gradients = False
        norm = self._gradient_norm()
        if math.isfinite(norm):
            limit = self.settings.max_grad_norm
            # The same rule as in torch's `clip_grad_norm_`.
            self._update(lr, clip_ratio=1.0 if limit is None else min(1.0, limit / (norm + 1e-6)))
            self.num_updates += 1
        return norm

    def wait_for_parameters(self) -> None:  # noqa: B027 (most optimizers have nothing to wait for)
        """Returns once this rank's parameters hold the last update."""

    @abstractmethod
    def moment(self, key: str, parameter: nn.Parameter) -> Tensor:
        """Returns the moment `exp_avg` or `exp_avg_sq` of `parameter`, in the parameter's shape."""

    @abstractmethod
    def load(self, moments: dict[nn.Parameter, tuple[Tensor, Tensor]], num_updates: int) -> None:
        """Sets each parameter's first and second moment, and the number of updates behind them."""

    @abstractmethod
    def _backward_passes(self, keep: bool) -> AbstractContextManager[None]:
        """Surrounds backward passes. They add to the present gradients if `keep`, and otherwise start from zero."""

    @abstractmethod
    def _gradient_norm(self) -> float:
        """Finishes summing the gradients over the ranks, and returns their norm."""

    @abstractmethod
    def _update(self, lr: float, clip_ratio: float) -> None:
        """Multiplies the gradients by `clip_ratio`, and takes an AdamW step."""
