"""megatron-core's DDP and optimizer, plain or distributed, over one adapter's fp32 factors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import OptimizerConfig, ParamKey, get_megatron_optimizer
from torch import Tensor, nn

from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.engines.optimizer import AdapterOptimizer
from lora_bridge.engines.protocol import EngineSettings
from lora_bridge.models.megatron.wrapping import finish_parameter_gather


class MegatronOptimizer(AdapterOptimizer):
    """Trains the adapter that is in `chunks` when it is made.

    Each adapter has DDP wrappers of its own around the same chunks, since a wrapper owns the gradient buffers.
    """

    def __init__(self, chunks: list[GPTModel], settings: EngineSettings, megatron: MegatronSettings) -> None:
        super().__init__(settings)
        self._megatron = megatron
        self.ddp_chunks = [_wrap(chunk, megatron, is_first=index == 0) for index, chunk in enumerate(chunks)]
        self._parameters = [
            parameter for chunk in chunks for parameter in chunk.parameters() if parameter.requires_grad
        ]
        config = OptimizerConfig(
            lr=0.0,
            min_lr=0.0,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            weight_decay=settings.weight_decay,
            use_distributed_optimizer=megatron.distributed_optimizer,
            overlap_param_gather=megatron.overlap_param_gather,
        )
        overrides = {ParamKey(name="*.lora_b"): {"lr_mult": settings.b_lr_ratio}}
        self._chain = get_megatron_optimizer(config, self.ddp_chunks, config_overrides=overrides)
        # A rank with no dense or no expert factors has a stub in that place.
        self._parts = [part for part in self._chain.chained_optimizers if not part.is_stub_optimizer]

    def wait_for_parameters(self) -> None:
        finish_parameter_gather(self.ddp_chunks)

    def moment(self, key: str, parameter: nn.Parameter) -> Tensor:
        whole = torch.zeros_like(parameter)
        for inner, owned, elements in self._owned(parameter):
            if key in inner.state.get(owned, ()):
                whole.view(-1)[elements] = inner.state[owned][key].view(-1)
        if self._megatron.distributed_optimizer:
            dense = parameter.allreduce  # type: ignore[attr-defined]
            dist.all_reduce(whole, group=_dense_group() if dense else parallel_state.get_expert_data_parallel_group())
        return whole

    def load(self, moments: dict[nn.Parameter, tuple[Tensor, Tensor]], num_updates: int) -> None:
        for parameter, (first, second) in moments.items():
            state = {"exp_avg": first, "exp_avg_sq": second}
            for inner, owned, elements in self._owned(parameter):
                inner.state[owned] = {
                    key: x.flatten()[elements].to(owned, copy=True).view_as(owned) for key, x in state.items()
                }
        self.num_updates = num_updates
        # torch counts updates for each parameter; TE and Apex count them for each group.
        for part in self._parts:
            if isinstance(part.optimizer, torch.optim.Adam):
                for state in part.optimizer.state.values():
                    state["step"] = torch.tensor(float(num_updates))
            else:
                for group in part.optimizer.param_groups:
                    group["step"] = num_updates

    @contextmanager
    def _backward_passes(self, keep: bool) -> Iterator[None]:
        # A schedule ends by reducing the buffers over the ranks, in place. So earlier gradients, which are reduced
        # already, are set aside and added afterwards.
        earlier = [(p.main_grad, p.main_grad.clone()) for p in self._parameters] if keep else []
        self._chain.zero_grad()
        for chunk in self.ddp_chunks:
            chunk.zero_grad_buffer()
        yield
        for gradient, addition in earlier:
            gradient.add_(addition)

    # These two are the parts of Megatron's own `step`, which would apply a gradient that is not finite.
    def _gradient_norm(self) -> float:
        self._chain.prepare_grads()
        return float(self._chain.get_grad_norm())

    def _update(self, lr: float, clip_ratio: float) -> None:
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group["lr"] = lr * group["lr_mult"]
                if clip_ratio < 1 and group["params"]:
                    torch._foreach_mul_([parameter.grad for parameter in group["params"]], clip_ratio)
        self._chain.step_with_ready_grads()
        if self._megatron.overlap_param_gather:
            # Megatron asks for the next gather as a backward pass ends. A forward pass between that and this update
            # would have used up the request, and the update would never reach the other ranks.
            for chunk in self.ddp_chunks:
                for buckets in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups):
                    buckets.param_gather_dispatched = False

    def _owned(self, parameter: nn.Parameter) -> Iterator[tuple[Any, Tensor, slice]]:
        """Yields this rank's share of `parameter`, if any, as (torch optimizer, the tensor that it steps, slice).

        The slice says which of the parameter's elements that tensor holds.
        """
        for part in self._parts:
            groups = part.optimizer.param_groups
            if not self._megatron.distributed_optimizer:
                if any(parameter is candidate for group in groups for candidate in group["params"]):
                    yield part.optimizer, parameter, slice(None)
            elif parameter in part.model_param_group_index_map:
                group, position = part.model_param_group_index_map[parameter]
                elements = part._get_model_param_range_map(parameter)["param"]
                yield part.optimizer, groups[group]["params"][position], slice(elements.start, elements.end)


def _wrap(chunk: GPTModel, megatron: MegatronSettings, *, is_first: bool) -> DistributedDataParallel:
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=megatron.distributed_optimizer,
        overlap_grad_reduce=megatron.overlap_grad_reduce,
        overlap_param_gather=megatron.overlap_param_gather,
    )
    return DistributedDataParallel(chunk.config, ddp_config, chunk, disable_bucketing=not is_first)


def _dense_group() -> dist.ProcessGroup:
    return parallel_state.get_data_parallel_group(with_context_parallel=True)
