"""The adaptable layers of a transformers model. Adapters attach in place, so base weights keep their names."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.adapters.layout import LayerLayout
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.experts import (
    attach_to_experts,
    expert_weights,
    experts_unsupported_reason,
    has_experts_interface,
)
from lora_bridge.models.huggingface.router import attach_to_router
from lora_bridge.models.sites import ModelSites, Site
from lora_bridge.ops.frozen import PackedStack
from lora_bridge.spec import Projection, Role

_ROUTER_NAMES = {"router", "gate", "shared_expert_gate"}
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def find_sites(model: Any) -> ModelSites:
    if hasattr(model, "peft_config"):
        raise UserError("This model is wrapped by PEFT. Pass the base model, and load the adapter with load_adapter.")
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    sites = [site for name, module in model.named_modules() if module is not head for site in _sites(name, module)]
    bypassing = tuple(f"{name}." for name, module in model.named_modules() if _runs_hub_kernel(module))
    unsupported_reason = (
        "a Hub kernel replaces its block and would skip the adapter. Load the model with use_kernels=False."
    )
    sites = [
        replace(s, unsupported_reason=unsupported_reason) if s.layout.projections[0].name.startswith(bypassing) else s
        for s in sites
    ]
    projections = [projection for site in sites for projection in site.layout.projections]
    return ModelSites([model], sites, projections, partial(_keep_recompute_connected, model))


def _runs_hub_kernel(module: Any) -> bool:
    if not hasattr(module, "kernel_layer_name"):
        return False
    forward = getattr(module, "_old_forward", module.forward)  # accelerate's hooks wrap it
    return getattr(forward, "__func__", forward) is not type(module).forward


def _sites(name: str, module: nn.Module) -> Iterator[Site]:
    leaf = name.rpartition(".")[2]
    weight = getattr(module, "weight", None)
    if has_experts_interface(module):
        top_k = next((value for key in _TOP_K_KEYS if isinstance(value := getattr(module.config, key, None), int)), 0)
        for key, weight_EOI in expert_weights(module).items():
            num_experts, out_features, in_features = weight_EOI.shape
            projection = Projection(
                f"{name}.{key}", "experts", in_features, out_features, num_experts, top_k, is_module=False
            )
            yield _site(
                projection, weight_EOI, partial(attach_to_experts, module, key), experts_unsupported_reason(module)
            )
    elif isinstance(module, nn.Linear):
        role = "router" if leaf in _ROUTER_NAMES else _role(name)
        projection = Projection(name, role, module.in_features, module.out_features)
        # A router that subclasses Linear returns its choices, not the product.
        is_plain = role != "router" or type(module) is nn.Linear
        yield _site(projection, module.weight, partial(_attach_to_linear if is_plain else attach_to_router, module))
    elif leaf in _ROUTER_NAMES and isinstance(weight, Tensor) and weight.dim() == 2:
        projection = Projection(name, "router", weight.shape[1], weight.shape[0], is_module=False)
        yield _site(projection, weight, partial(attach_to_router, module))
    elif leaf == "experts" and (weight := next(module.parameters(recurse=False), None)) is not None:
        # Listed all the same, so that 'all-linear' fails here and does not quietly leave the experts out.
        unsupported_reason = (
            f"{type(module).__name__} does not use transformers' experts interface. If the checkpoint is quantised, "
            "load it dequantised; otherwise exclude 'experts'."
        )
        yield _site(Projection(f"{name}.down_proj", "experts", 0, 0), weight, lambda adapter: None, unsupported_reason)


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


def _role(name: str) -> Role:
    parents = name.split(".")[:-1]
    if "experts" in parents:
        return "experts"
    return "attention" if any("attn" in parent or "attention" in parent for parent in parents) else "mlp"


def _attach_to_linear(linear: nn.Module, adapter: Adapter) -> None:
    linear.adapter = adapter
    linear.register_forward_hook(_add_adapter, with_kwargs=True, prepend=True)


def _add_adapter(linear: Any, args: tuple, kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
    return linear.adapter(args[0] if args else kwargs["input"], output)


def _keep_recompute_connected(model: Any) -> None:
    # Re-entrant recompute gives a layer no backward pass unless its input needs a gradient, and the embeddings are
    # frozen now. transformers does this itself when recompute is turned on later.
    flags = ("is_activation_checkpointing", "is_gradient_checkpointing")  # the newer name first
    if next((getattr(model, flag) for flag in flags if hasattr(model, flag)), False):
        model.enable_input_require_grads()
