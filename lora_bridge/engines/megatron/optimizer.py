"""megatron-core's optimizer, plain or distributed, over the fp32 factors."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig, ParamKey, get_megatron_optimizer
from torch import Tensor, nn

from lora_bridge.engines.protocol import EngineSettings, clip_ratio


class FactorOptimizer:
    def __init__(self, chunks: list[Any], settings: EngineSettings) -> None:
        ddp = chunks[0].ddp_config
        config = OptimizerConfig(
            lr=0.0,
            min_lr=0.0,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            weight_decay=settings.weight_decay,
            use_distributed_optimizer=ddp.use_distributed_optimizer,
            overlap_param_gather=ddp.overlap_param_gather,
        )
        overrides = {ParamKey(name="*.lora_b"): {"lr_mult": settings.b_lr_ratio}}
        self.chain = get_megatron_optimizer(config, chunks, config_overrides=overrides)
        # A rank with no dense or no expert factors has a stub in that place.
        self.parts = [part for part in self.chain.chained_optimizers if not part.is_stub_optimizer]
        self.is_distributed, self.max_grad_norm = ddp.use_distributed_optimizer, settings.max_grad_norm
        self.num_updates = 0

    def zero_grad(self) -> None:
        self.chain.zero_grad()

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """The parts of Megatron's own `step`, which would apply a gradient that is not finite."""
        self.chain.prepare_grads()
        norm = float(self.chain.get_grad_norm())
        if not math.isfinite(norm):
            return norm
        ratio = clip_ratio(norm, self.max_grad_norm)
        for part in self.parts:
            for group in part.optimizer.param_groups:
                group["lr"] = lr * group["lr_mult"]
                if ratio < 1 and group["params"]:
                    torch._foreach_mul_([parameter.grad for parameter in group["params"]], ratio)
        self.chain.step_with_ready_grads()
        self.num_updates += 1
        return norm

    def moment(self, key: str, parameter: nn.Parameter) -> Tensor:
        """A whole moment of `parameter`. Every data-parallel rank must ask, in the same order."""
        whole = torch.zeros_like(parameter)
        for inner, owned, elements in self._owned(parameter):
            if key in inner.state.get(owned, ()):
                whole.view(-1)[elements] = inner.state[owned][key].view(-1)
        if self.is_distributed:
            dense = parameter.allreduce  # type: ignore[attr-defined]
            dist.all_reduce(whole, group=_dense_group() if dense else parallel_state.get_expert_data_parallel_group())
        return whole

    def load_moments(self, parameter: nn.Parameter, first: Tensor, second: Tensor) -> None:
        for inner, owned, elements in self._owned(parameter):
            state = {"exp_avg": first, "exp_avg_sq": second}
            inner.state[owned] = {
                key: x.flatten()[elements].to(owned, copy=True).view_as(owned) for key, x in state.items()
            }

    def load_num_updates(self, num_updates: int) -> None:
        """After the moments. torch counts updates per parameter; TE and Apex count them per group."""
        self.num_updates = num_updates
        for part in self.parts:
            if isinstance(part.optimizer, torch.optim.Adam):
                for state in part.optimizer.state.values():
                    state["step"] = torch.tensor(float(num_updates))
            else:
                for group in part.optimizer.param_groups:
                    group["step"] = num_updates

    def _owned(self, parameter: nn.Parameter) -> Iterator[tuple[Any, Tensor, slice]]:
        """The inner optimizer, the tensor that it steps and the elements that this is, if this rank has any."""
        for part in self.parts:
            groups = part.optimizer.param_groups
            if not self.is_distributed:
                if any(parameter is candidate for group in groups for candidate in group["params"]):
                    yield part.optimizer, parameter, slice(None)
            elif parameter in part.model_param_group_index_map:
                group, position = part.model_param_group_index_map[parameter]
                elements = part._get_model_param_range_map(parameter)["param"]
                yield part.optimizer, groups[group]["params"][position], slice(elements.start, elements.end)


def _dense_group() -> Any:
    return parallel_state.get_data_parallel_group(with_context_parallel=True)
