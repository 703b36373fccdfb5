"""The adaptable layers of a transformers model. Adapters attach in place, so base weights keep their names."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.adapters.layout import LayerLayout
from lora_bridge.errors import UserError
from lora_bridge.families import Family, family_of
from lora_bridge.models.huggingface.experts import (
    attach_to_experts,
    expert_weights,
    experts_unsupported_reason,
    has_experts_interface,
)
from lora_bridge.models.huggingface.roles import LayerRoles
from lora_bridge.models.huggingface.router import attach_to_router
from lora_bridge.models.huggingface.scaled_inputs import give_experts_interface, scales_expert_inputs
from lora_bridge.models.huggingface.vocabulary import (
    attach_to_embeddings,
    embeddings_unsupported_reason,
    vocabulary_roles,
)
from lora_bridge.models.huggingface.wrappers import plain_modules, unwrapped
from lora_bridge.models.sites import ModelSites, Site
from lora_bridge.ops.frozen import PackedStack
from lora_bridge.spec import Projection, Role


def find_sites(model: nn.Module) -> ModelSites:
    """Lists the layers of a transformers model that can get an adapter."""
    model = unwrapped(model)
    if hasattr(model, "peft_config"):
        raise UserError("This model is wrapped by PEFT. Pass the base model, and load the adapter with load_adapter.")
    # The outermost config names the family, even if the user has put the model inside a module of their own.
    family = family_of(next((module.config for module in model.modules() if hasattr(module, "config")), None))
    roles = vocabulary_roles(model)
    modules = plain_modules(model)
    layer_roles = LayerRoles(modules, family)
    sites: list[Site] = []
    for name, module in modules.items():
        if module in roles:
            sites += _vocabulary_sites(name, module, roles[module], family)
        else:
            sites += _sites_of(name, modules, layer_roles, family)

    kernel_blocks = tuple(f"{name}." for name, module in modules.items() if _runs_hub_kernel(module))
    reason = "a Hub kernel replaces its block and would skip the adapter. Load the model with use_kernels=False."
    sites = [
        replace(site, unsupported_reason=reason) if site.layout.projections[0].name.startswith(kernel_blocks) else site
        for site in sites
    ]
    projections = [projection for site in sites for projection in site.layout.projections]
    return ModelSites([model], sites, projections, partial(_keep_recompute_connected, model))


def _runs_hub_kernel(module: Any) -> bool:
    """Says whether the `kernels` package has replaced this module's forward."""
    if not hasattr(module, "kernel_layer_name"):
        return False
    forward = getattr(module, "_old_forward", module.forward)  # accelerate's hooks wrap it
    return getattr(forward, "__func__", forward) is not type(module).forward


def _sites_of(name: str, modules: dict[str, nn.Module], roles: LayerRoles, family: Family) -> Iterator[Site]:
    """Yields the sites of one module, not of its children: each stack of experts, or a linear layer or a router."""
    parent, _, leaf = name.rpartition(".")
    module: Any = modules[name]
    block: Any = modules[parent]
    weight = getattr(module, "weight", None)
    role = roles.role(name)
    new_projection = partial(Projection, model_type=family.model_type, needs_naming=roles.needs_naming(name))

    def stack(key: str, weight_EOI: Tensor | PackedStack, top_k: int) -> Projection:
        num_experts, outputs, inputs = weight_EOI.shape
        return new_projection(f"{name}.{key}", "experts", inputs, outputs, num_experts, top_k, is_module=False)

    if has_experts_interface(module):
        for key, weight_EOI in expert_weights(module).items():
            projection = stack(key, weight_EOI, family.top_k(module.config))
            attach = partial(attach_to_experts, module, key)
            yield _site(projection, weight_EOI, attach, experts_unsupported_reason(module))
    elif leaf == "experts" and scales_expert_inputs(block, family):
        for key, weight_EIO in module.named_parameters(recurse=False):
            attach = partial(_attach_to_scaled_inputs, block, key)
            yield _site(stack(key, weight_EIO.mT, block.top_k), weight_EIO, attach, experts_unsupported_reason(module))
    elif isinstance(module, nn.Linear):
        projection = new_projection(name, role, module.in_features, module.out_features)
        # A router that subclasses Linear returns the chosen experts, so a hook on its output would not see the logits.
        is_plain = leaf not in family.router_names or type(module) is nn.Linear
        attach = partial(_attach_to_linear if is_plain else attach_to_router, module)
        yield _site(projection, module.weight, partial(_warn_and, attach) if roles.is_never_called(name) else attach)
    elif type(module).__name__ == "Conv1D" and hasattr(module, "nf"):  # GPT-2's linear layer
        projection = new_projection(name, role, *module.weight.shape, is_transposed=True)
        yield _site(projection, module.weight, partial(_attach_to_linear, module))
    elif leaf in family.router_names and isinstance(weight, Tensor) and weight.dim() == 2:
        projection = new_projection(name, role, weight.shape[1], weight.shape[0], is_module=False)
        yield _site(projection, weight, partial(attach_to_router, module))
    elif leaf == "experts" and (weight := next(module.parameters(recurse=False), None)) is not None:
        # Listed all the same, so that 'all-linear' fails here and does not quietly leave the experts out.
        unsupported_reason = (
            f"{type(module).__name__} does not use transformers' experts interface. If the checkpoint is quantised, "
            "load it dequantised; otherwise exclude 'experts'."
        )
        projection = new_projection(f"{name}.down_proj", "experts", 0, 0)
        yield _site(projection, weight, lambda adapter: None, unsupported_reason)


def _vocabulary_sites(name: str, module: nn.Module, role: Role, family: Family) -> Iterator[Site]:
    """Yields the site of the embeddings or of the head, unless that is a layer of an unknown kind."""
    if isinstance(module, nn.Embedding):
        projection = Projection(name, role, module.num_embeddings, module.embedding_dim, model_type=family.model_type)
        attach = partial(attach_to_embeddings, module)
        site = _site(projection, module.weight, attach, embeddings_unsupported_reason(module))
    elif isinstance(module, nn.Linear):
        projection = Projection(name, role, module.in_features, module.out_features, model_type=family.model_type)
        site = _site(projection, module.weight, partial(_attach_to_linear, module))
    else:
        return
    yield replace(site, vocabulary_weight=None if site.unsupported_reason else module.weight)


def _site(
    projection: Projection,
    weight: Tensor | PackedStack,
    attach: Callable[[Adapter], None],
    unsupported_reason: str | None = None,
) -> Site:
    if hasattr(weight, "device_mesh"):
        unsupported_reason = (
            "its weight is a DTensor. Inject before FSDP wraps the model; for TP or EP use the Megatron engine."
        )
    return Site(
        LayerLayout.whole(projection), weight.device, weight.dtype, attach, unsupported_reason=unsupported_reason
    )


def _attach_to_scaled_inputs(block: Any, key: str, adapter: Adapter) -> None:
    give_experts_interface(block)
    attach_to_experts(block.experts, key, adapter)


def _attach_to_linear(linear: nn.Module, adapter: Adapter) -> None:
    linear.adapter = adapter
    linear.register_forward_hook(_add_adapter, with_kwargs=True, prepend=True)


def _warn_and(attach: Callable[[Adapter], None], adapter: Adapter) -> None:
    """Attaches an adapter that cannot act. It is not refused, since saved adapters may have one."""
    leaf = adapter.layout.projections[0].leaf
    message = f"An adapter on {leaf} does nothing: the model reads that layer's weight, and never calls the layer."
    warnings.warn(f"{message} Take it out of the targets.", stacklevel=1)
    attach(adapter)


def _add_adapter(linear: Any, args: tuple, kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
    return linear.adapter(args[0] if args else next(iter(kwargs.values())), output)


def _keep_recompute_connected(model: Any) -> None:
    """Makes the embeddings' output need a gradient, if activation recompute is already on.

    Re-entrant recompute gives a layer no backward pass unless its input needs a gradient, and the embeddings are frozen
    now. transformers does this itself when recompute is turned on later.
    """
    flags = ("is_activation_checkpointing", "is_gradient_checkpointing")  # the newer name first
    if next((getattr(model, flag) for flag in flags if hasattr(model, flag)), False):
        model.enable_input_require_grads()
