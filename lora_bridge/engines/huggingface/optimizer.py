"""torch's AdamW over one adapter's fp32 factors, with the gradients summed over data-parallel ranks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.adapters.layout import FACTORS
from lora_bridge.distributed import World
from lora_bridge.engines.optimizer import AdapterOptimizer
from lora_bridge.engines.protocol import EngineSettings


class TorchOptimizer(AdapterOptimizer):
    """Steps an adapter with torch's AdamW. Each rank accumulates its own gradients, and the step sums them once."""

    def __init__(self, layers: list[Adapter], settings: EngineSettings, world: World) -> None:
        super().__init__(settings)
        self._world = world
        groups = [{"params": [layer.factor(factor) for layer in layers]} for factor in FACTORS]
        self._adamw = torch.optim.AdamW(
            groups, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay, fused=True
        )
        # The gradients are views of one buffer: one collective sums them, and none is ever None.
        parameters = [parameter for group in groups for parameter in group["params"]]
        sizes = [parameter.numel() for parameter in parameters]
        self._gradients = parameters[0].new_zeros(sum(sizes))
        for parameter, part in zip(parameters, self._gradients.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)

    def moment(self, key: str, parameter: nn.Parameter) -> Tensor:
        return self._adamw.state[parameter][key] if self._adamw.state else torch.zeros_like(parameter)

    def load(self, moments: dict[nn.Parameter, tuple[Tensor, Tensor]], num_updates: int) -> None:
        self.num_updates = num_updates
        for parameter, (first, second) in moments.items():
            self._adamw.state[parameter] = {
                "step": torch.tensor(float(num_updates), device=parameter.device),
                "exp_avg": first.to(parameter),
                "exp_avg_sq": second.to(parameter),
            }

    @contextmanager
    def _backward_passes(self, keep: bool) -> Iterator[None]:
        if not keep:
            self._gradients.zero_()
        yield

    def _gradient_norm(self) -> float:
        self._world.sum_(self._gradients)
        return float(torch.nn.utils.get_total_norm(self._gradients.split(2**20)))

    def _update(self, lr: float, clip_ratio: float) -> None:
        if clip_ratio < 1:
            self._gradients.mul_(clip_ratio)
        group_a, group_b = self._adamw.param_groups
        group_a["lr"] = lr
        group_b["lr"] = lr * self.settings.b_lr_ratio
        self._adamw.step()
