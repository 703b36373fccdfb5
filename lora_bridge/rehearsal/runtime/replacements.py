"""The few functions of Megatron and TE that retargeting cannot carry to the CPU, replaced as their modules load."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lora_bridge.rehearsal.runtime import attention, device


def _skip_shared_library(module: Any) -> None:
    module.load_framework_extension = lambda framework: None


def _use_device_generator(module: Any) -> None:
    """These functions reach the CUDA generator through torch's private names."""
    module._get_cuda_rng_state = device.random.get_rng_state
    module._set_cuda_rng_state = device.random.set_rng_state
    tracked_fork = module.CudaRNGStatesTracker.fork

    @contextlib.contextmanager
    @functools.wraps(tracked_fork)
    def fork(*args: Any, **kwargs: Any) -> Iterator[None]:
        with tracked_fork(*args, **kwargs), device.random.in_use():
            yield

    module.CudaRNGStatesTracker.fork = fork


def _convert_split_sizes(module: Any) -> None:
    """All-to-all sizes must become numpy, and Megatron converts only those that it has to fetch from a GPU."""

    def maybe_move_tensor_to_cpu(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor

    module.maybe_move_tensor_to_cpu = maybe_move_tensor_to_cpu


def _release_groups(module: Any) -> None:
    """megatron-core 0.16 forgets its groups without destroying them, and each gloo group holds threads and sockets."""
    forget_groups = module.destroy_model_parallel

    @functools.wraps(forget_groups)
    def destroy_model_parallel(*args: Any, **kwargs: Any) -> None:
        groups = list(getattr(module, "_global_process_group_list", None) or [])
        forget_groups(*args, **kwargs)
        module._global_process_group_list = None
        for group in reversed(groups):
            if group in torch.distributed.distributed_c10d._world.pg_map:
                torch.distributed.destroy_process_group(group)

    module.destroy_model_parallel = destroy_model_parallel


def _replace_attention(module: Any) -> None:
    """TE's only plain-torch backend has no context parallelism."""
    module.DotProductAttention.forward = attention.forward_like(module.DotProductAttention.forward)


AFTER_IMPORT: dict[str, Callable[[Any], None]] = {
    "megatron.core.parallel_state": _release_groups,
    "megatron.core.tensor_parallel.random": _use_device_generator,
    "megatron.core.transformer.moe.moe_utils": _convert_split_sizes,
    "transformer_engine.common": _skip_shared_library,
    "transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention": _replace_attention,
    "transformer_engine.pytorch.distributed": _use_device_generator,
}
