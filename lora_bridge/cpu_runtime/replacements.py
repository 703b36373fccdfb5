"""Replaces the few functions of Megatron and TE that rewriting their source cannot make work on the CPU.

Each table maps a module's name to the function that patches it once it has loaded. `FOR_THE_KERNELS` is what running
without TE's and FLA's kernels needs on any device.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lora_bridge.cpu_runtime import attention, delta_net, device


def _skip_shared_library(module: Any) -> None:
    module.load_framework_extension = lambda framework: None


def _use_device_generator(module: Any) -> None:
    """Points the module's RNG functions at our generator. The originals reach CUDA's through torch's private names."""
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
    """Makes Megatron convert all-to-all sizes to numpy, which it otherwise does only for tensors on a GPU."""

    def maybe_move_tensor_to_cpu(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor

    module.maybe_move_tensor_to_cpu = maybe_move_tensor_to_cpu


def _reuse_groups(module: Any) -> None:
    """Keeps process groups from one parallel state to the next, so that a process can try layout after layout.

    A gloo group holds its threads and sockets while anything refers to it, even once destroyed, and megatron-core
    0.16's MoE models are never freed.
    """
    create_anew = module.create_group
    groups: dict[tuple[Any, ...], Any] = {}

    def create_group(ranks: Any = None, timeout: Any = None, backend: str | None = None, **options: Any) -> Any:
        if backend is not None or ranks is None:  # Megatron destroys its explicit gloo groups one by one
            return create_anew(ranks, timeout, backend, **options)
        world = torch.distributed.group.WORLD
        if any(key[0] is not world for key in groups):
            groups.clear()
        key = (world, tuple(ranks), timeout, options.get("group_desc"))
        if key not in groups:
            groups[key] = torch.distributed.new_group(ranks, timeout, **options)
        return groups[key]

    module.create_group = create_group


def _give_cross_entropy_a_signature(module: Any) -> None:
    """Wraps TE's `parallel_cross_entropy` in a Python function, since megatron-core 0.21 inspects it at import.

    In early TE releases it is `Function.apply`, which may be a builtin without a signature.
    """
    if inspect.isbuiltin(apply := module.parallel_cross_entropy):
        module.parallel_cross_entropy = lambda *args: apply(*args)


def _replace_attention(module: Any) -> None:
    """Installs our attention, since TE's only plain-torch backend has no context parallelism."""
    module.DotProductAttention.forward = attention.forward_like(module.DotProductAttention.forward)


def _replace_linear_attention(module: Any) -> None:
    """Gives Gated DeltaNet our versions of FLA's kernels. No `fla` module is made, since transformers would use it."""
    module.causal_conv1d = delta_net.causal_conv1d
    module.chunk_gated_delta_rule = delta_net.chunk_gated_delta_rule
    module.l2norm = delta_net.l2norm
    module.HAVE_FLA = True


FOR_THE_CPU: dict[str, Callable[[Any], None]] = {
    "megatron.core.parallel_state": _reuse_groups,
    "megatron.core.tensor_parallel.random": _use_device_generator,
    "megatron.core.transformer.moe.moe_utils": _convert_split_sizes,
    "transformer_engine.pytorch.distributed": _use_device_generator,
}
FOR_THE_KERNELS: dict[str, Callable[[Any], None]] = {
    "megatron.core.ssm.gated_delta_net.common": _replace_linear_attention,
    "transformer_engine.common": _skip_shared_library,
    "transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention": _replace_attention,
    "transformer_engine.pytorch.cross_entropy": _give_cross_entropy_a_signature,
}
