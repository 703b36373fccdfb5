"""Our implementation of transformers' experts interface: sort the tokens, multiply by groups, add the adapters.

Shapes: N tokens; K experts per token; T routed rows; E experts; H hidden; F expert width; I and O the input
and output features of either projection.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.adapters.grouped import LowRank
from lora_bridge.models.huggingface.activation import activate
from lora_bridge.models.huggingface.chunking import in_token_chunks
from lora_bridge.ops.dispatch import Dispatch
from lora_bridge.ops.frozen import PackedStack, decode_kernel, frozen_gemm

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
    """Returns the two projections by name, each viewed as [E, O, I]."""
    stacks = {key: getattr(experts, key) for key in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")}
    return {key: w.mT if experts.is_transposed and isinstance(w, Tensor) else w for key, w in stacks.items()}


def use_grouped_experts(experts: Any) -> None:
    """Switches this one module to our implementation, which runs adapters and packed weights."""
    from transformers.integrations.moe import ExpertsInterface

    if hasattr(experts, "adapter"):
        return
    ExpertsInterface.register(_IMPLEMENTATION, grouped_forward)
    experts.adapter = nn.ModuleDict()
    experts.chunk_tokens = None
    # A config of its own: `generate` and `set_experts_implementation` switch the model's, and would drop adapters.
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation_internal = _IMPLEMENTATION


def attach_to_experts(experts: Any, key: str, adapter: Adapter) -> None:
    use_grouped_experts(experts)
    experts.adapter[key] = adapter


def grouped_forward(experts: Any, hidden_NH: Tensor, chosen_NK: Tensor, gates_NK: Tensor) -> Tensor:
    # torch.compile cannot trace a grouped GEMM in every dtype, and would compile anew for each routing.
    if torch.compiler.is_compiling():
        return torch.compiler.disable(grouped_forward)(experts, hidden_NH, chosen_NK, gates_NK)
    return in_token_chunks(partial(_run_experts, experts), experts.chunk_tokens, hidden_NH, chosen_NK, gates_NK)


def _run_experts(experts: Any, hidden_NH: Tensor, chosen_NK: Tensor, gates_NK: Tensor) -> Tensor:
    (up_key, up_EOI), (_, down_EOI) = expert_weights(experts).items()
    dispatch = Dispatch.of(chosen_NK, gates_NK, up_EOI.shape[0], hidden_NH.dtype)
    groups = dispatch.groups

    def project(key: str, weight_EOI: Tensor | PackedStack, x_TI: Tensor) -> Tensor:
        adapter = experts.adapter[key] if key in experts.adapter else None  # noqa: SIM401 (not a dict)
        if adapter is None or not adapter.enabled:
            return frozen_gemm(x_TI, weight_EOI, groups)
        if not adapter.training and (kernel := decode_kernel(x_TI, weight_EOI)):
            return kernel(x_TI, groups.offsets_E, LowRank(*adapter.fused_operands(x_TI, groups)))
        return adapter(x_TI, frozen_gemm(x_TI, weight_EOI, groups), groups)

    up_bias, down_bias = (
        getattr(experts, f"{key}_bias") if experts.has_bias else None for key in (up_key, "down_proj")
    )
    wide_TO = project(up_key, up_EOI, dispatch.spread(hidden_NH))
    # The gates scale the down projection's input, not its output: the same result, and backward keeps no [T, H].
    active_TF = activate(experts, wide_TO, dispatch.gates_T.to(wide_TO.dtype), up_bias, dispatch.expert_T)
    return dispatch.combine(project("down_proj", down_EOI, active_TF), down_bias).to(hidden_NH.dtype)
