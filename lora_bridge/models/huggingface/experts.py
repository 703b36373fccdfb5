"""Our implementation of transformers' experts interface: sort the tokens, multiply by groups, add the adapters.

Shapes: N tokens; K experts per token; T routed rows; E experts; H hidden; F expert width; I and O the input
and output features of either projection.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.models.huggingface.activation import activate
from lora_bridge.models.huggingface.dispatch import Dispatch
from lora_bridge.ops.frozen import PackedStack, frozen_gemm

_IMPLEMENTATION = "lora_bridge"


def has_experts_interface(module: nn.Module) -> bool:
    return all(hasattr(module, flag) for flag in ("is_transposed", "has_gate", "has_bias", "config", "down_proj"))


def experts_unsupported_reason(experts: Any) -> str | None:
    if getattr(experts, "has_post_expert_norm", False):
        return "experts that end in a norm are not supported. Exclude 'experts'."
    if experts.down_proj.dtype.itemsize < 2:
        return "its experts are quantised. Load the checkpoint dequantised, or exclude 'experts'."
    return None


def expert_weights(experts: Any) -> dict[str, Tensor | PackedStack]:
    """The two projections by name, each viewed as [E, O, I]."""
    stacks = {key: getattr(experts, key) for key in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")}
    return {key: w.mT if experts.is_transposed and isinstance(w, Tensor) else w for key, w in stacks.items()}


def use_grouped_experts(experts: Any) -> None:
    """Makes this one module run `_forward`."""
    from transformers.integrations.moe import ExpertsInterface

    if hasattr(experts, "adapter"):
        return
    ExpertsInterface.register(_IMPLEMENTATION, _forward)
    experts.adapter = nn.ModuleDict()
    # A config of its own: `generate` and `set_experts_implementation` switch the model's, and would drop adapters.
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation_internal = _IMPLEMENTATION


def attach_to_experts(experts: Any, key: str, adapter: Adapter) -> None:
    use_grouped_experts(experts)
    experts.adapter[key] = adapter


def _forward(experts: Any, hidden_NH: Tensor, chosen_NK: Tensor, gates_NK: Tensor) -> Tensor:
    (up_key, up_EOI), (_, down_EOI) = expert_weights(experts).items()
    num_experts = up_EOI.shape[0]
    dispatch = Dispatch.of(chosen_NK, num_experts, hidden_NH.dtype)

    def project(key: str, weight_EOI: Tensor | PackedStack, x_TI: Tensor) -> Tensor:
        y_TO = frozen_gemm(x_TI, weight_EOI, dispatch.groups)
        return experts.adapter[key](x_TI, y_TO, dispatch.groups) if key in experts.adapter else y_TO

    wide_TO = project(up_key, up_EOI, dispatch.spread(hidden_NH))
    bias_EO = getattr(experts, f"{up_key}_bias") if experts.has_bias else None
    # The gates scale the down projection's input, not its output: the same result, and backward keeps no [T, H].
    gates_NK = gates_NK.to(wide_TO.dtype)
    active_TF = activate(experts, wide_TO, dispatch.spread_gates(gates_NK), bias_EO, dispatch.expert_T)
    output_NH = dispatch.combine(project("down_proj", down_EOI, active_TF))
    if experts.has_bias:
        gates_NE = gates_NK.new_zeros(len(gates_NK), num_experts).scatter_add(1, chosen_NK, gates_NK)
        output_NH = torch.addmm(output_NH, gates_NE, experts.down_proj_bias.to(gates_NE.dtype))
    return output_NH.to(hidden_NH.dtype)
