"""Makes a Megatron or Transformer Engine layer call its adapter.

The layer stays where it is and gains a child, `adapter`, and a subclass of the same name. So base weights keep their
names and load as before, and whatever reads the layer's attributes or class name still finds them.
"""

from collections.abc import Sequence
from functools import cache
from inspect import isfunction
from typing import Any

import torch
from torch import Tensor, nn

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.adapters.grouped import TokenGroups
from lora_bridge.models.bare_weights import AdaptLinear
from lora_bridge.models.megatron import layers


def attach_to_linear(layer: Any, adapter: Adapter) -> None:
    """Makes a linear layer add `adapter`'s update to its output. The layer may be grouped, or begin with a norm."""
    layer.adapter = adapter
    if layers.has_norm(layer):
        layer.keeps_norm_output = getattr(layer, "return_layernorm_output", False)
        layer.return_layernorm_output = True
    extend(layer, _Grouped if layers.is_grouped(layer) else _WithNorm if layers.has_norm(layer) else _Linear)


def attach_to_sequential_experts(experts: Any, leaf: str, adapter: Adapter) -> None:
    """Makes the layer `leaf` of every local expert call one stacked adapter, as a grouped layer does."""
    if not hasattr(experts, "adapter"):
        experts.adapter = nn.ModuleDict()
    experts.adapter[leaf] = adapter
    for index, expert in enumerate(experts.local_experts):
        layer = getattr(expert, leaf)
        # Not registered as a child, so that the adapter is stored once.
        vars(layer).update(expert_adapters=experts.adapter, adapter_key=leaf, expert_index=index)
        extend(layer, _OneExpert)


def attach_to_router(router: Any, adapter: Adapter) -> None:
    router.adapter = adapter
    extend(router, _Router)


def attach_to_shared_expert_gate(shared_expert: Any, adapter: Adapter) -> None:
    shared_expert.adapter = adapter
    extend(shared_expert, _GatedSharedExpert)


def extend(module: Any, mixin: type) -> None:
    """Gives `module` a subclass of its own class, with the methods of `mixin`."""
    base: type = type(module)
    module.__class__ = _subclass(base, mixin)


@cache
def _subclass(base: type, mixin: type) -> type:
    # The methods are copied in, since Python refuses to reassign `__class__` to some classes with a second parent.
    members = {name: member for parent in mixin.__mro__[-2::-1] for name, member in vars(parent).items()}
    methods = {name: member for name, member in members.items() if isfunction(member)}
    return type(base.__name__, (base,), {**methods, "base_class": base, "__module__": __name__})


class _Linear:
    """The methods that an adapted linear layer gains. `base_class` is the layer's original class."""

    adapter: Adapter
    base_class: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else next(kwargs[name] for name in ("x", "inp", "input_") if name in kwargs)
        return self._adapt(x, self.base_class.forward(self, *args, **kwargs), args[1:], kwargs)

    def _adapt(self, x: Tensor, result: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Adds the adapter's update to `result`, which is the layer's output or a tuple that starts with it."""
        adapter = self._active_adapter()
        if adapter is None:
            return result
        groups = self._token_groups(x, args, kwargs)
        if isinstance(result, Tensor):
            return adapter(x, result, groups)
        return (adapter(x, result[0], groups), *result[1:])

    def _active_adapter(self) -> Adapter | None:
        return self.adapter if isinstance(self.adapter, Adapter) else None

    def _token_groups(self, x: Tensor, args: tuple, kwargs: dict[str, Any]) -> TokenGroups | None:
        return None

    def set_activation_dtype(self: Any, inp: Tensor) -> None:
        # TE wants every parameter below the layer in the input's dtype, and the factors are fp32.
        children = self._modules
        self._modules = {}
        try:
            self.base_class.set_activation_dtype(self, inp)
        finally:
            self._modules = children

    def __repr__(self) -> str:
        # Some builds' own repr reads attributes that they do not have, and megatron-core's hides children.
        in_features, out_features = layers.local_features(self)
        adapter = self._active_adapter()
        if adapter is None:
            return f"{type(self).__name__}(in_features={in_features}, out_features={out_features}, adapter=None)"
        sharding = adapter.sharding
        tp_size = 1 if sharding.split == "none" or sharding.group is None else sharding.group.size()
        return (
            f"{type(self).__name__}(in_features={in_features}, out_features={out_features}, "
            f"bias={layers.has_bias(self)}, tp_size={tp_size}, adapter={adapter!r})"
        )


class _Grouped(_Linear):
    """For a grouped linear layer, which is told how many rows each expert has."""

    def _token_groups(self, x: Tensor, args: tuple, kwargs: dict[str, Any]) -> TokenGroups:
        return TokenGroups.from_counts(args[0] if args else kwargs["m_splits"], x.device)


class _OneExpert(_Linear):
    """For one expert's layer in a `SequentialMLP`, which uses its own entry of the stacked adapter."""

    expert_adapters: Any
    adapter_key: str
    expert_index: int

    def _active_adapter(self) -> Adapter | None:
        return getattr(self.expert_adapters, self.adapter_key, None)

    def _token_groups(self, x: Tensor, args: tuple, kwargs: dict[str, Any]) -> TokenGroups:
        counts = [0] * len(self.expert_adapters[self.adapter_key].layout.layer.experts)
        counts[self.expert_index] = x.shape[:-1].numel()
        return TokenGroups.from_counts(counts, x.device)


class _WithNorm(_Linear):
    """For a layer that fuses a norm before its matmul. The adapter's input is the norm's output."""

    keeps_norm_output: bool

    def _adapt(self, x: Tensor, result: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        # TE appends the norm's output to its result, and megatron-core may wrap that in a pair with None.
        is_wrapped = isinstance(result, tuple) and isinstance(result[0], tuple)
        inner = result[0] if is_wrapped else result
        if isinstance(inner, Tensor) or inner[-1] is None or inner[-1].dim() == 1:
            return _Linear._adapt(self, layers.recompute_norm(self, x), result, args, kwargs)
        normed = inner[-1]
        if not self.keeps_norm_output:
            inner = inner[0] if len(inner) == 2 else inner[:-1]
        inner = _Linear._adapt(self, normed, inner, args, kwargs)
        return (inner, *result[1:]) if is_wrapped else inner


class _Router:
    """For a router, whose `gating` computes its logits."""

    adapter: Adapter
    base_class: Any

    def gating(self, x: Tensor) -> Tensor:
        return self.adapter(x, self.base_class.gating(self, x))


class _GatedSharedExpert:
    """For a shared expert, which multiplies by its gate's bare weight in one of these two methods."""

    adapter: Adapter
    base_class: Any
    gate_weight: Tensor

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        with AdaptLinear(self.adapter, lambda weight: weight is self.gate_weight):
            return self.base_class.forward(self, *args, **kwargs)

    def pre_forward_comm(self, *args: Any, **kwargs: Any) -> None:
        with AdaptLinear(self.adapter, lambda weight: weight is self.gate_weight):
            self.base_class.pre_forward_comm(self, *args, **kwargs)


def keep_backward_alive(embedding: nn.Module) -> None:
    """Makes the frozen embeddings' output require a gradient. Without that, recomputed blocks get no backward pass."""
    if _require_gradient not in embedding._forward_hooks.values():
        embedding.register_forward_hook(_require_gradient)


def _require_gradient(embedding: nn.Module, args: tuple, output: Tensor) -> Tensor:
    return output.detach().requires_grad_() if torch.is_grad_enabled() and not output.requires_grad else output


def finish_parameter_gather(chunks: Sequence[Any]) -> None:
    """Gathers the other ranks' updates now. With an overlapped gather they would arrive in the next forward pass."""
    for chunk in chunks:
        if getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False):
            chunk.start_param_sync(force_sync=True)
