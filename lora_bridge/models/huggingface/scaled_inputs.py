"""Runs an MoE block whose routing weights scale the experts' input, as Llama 4's do, on our grouped experts.

transformers gives every token to every expert there, at a weight of zero for those that were not chosen. Such an expert
returns zero, so leaving it out gives the same result.
Shapes: N tokens; E experts; K experts per token; H hidden.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from lora_bridge.families import Family, family_of
from lora_bridge.models.huggingface.experts import grouped_forward, has_experts_interface, use_grouped_experts


def scales_expert_inputs(block: nn.Module, family: Family) -> bool:
    """Says whether `block` is such an MoE block, with its experts still as transformers made them."""
    experts: Any = getattr(block, "experts", None)
    return (
        family.scales_expert_inputs
        and isinstance(getattr(experts, "down_proj", None), Tensor)
        and not has_experts_interface(experts)
    )


def group_scaled_experts(model: nn.Module) -> None:
    """Gives transformers' experts interface to every such block of `model`, if it has any."""
    family = family_of(getattr(model, "config", None))
    for block in list(model.modules()):
        if scales_expert_inputs(block, family):
            give_experts_interface(block)


def give_experts_interface(block: Any) -> None:
    """Makes the block call its experts as other families' blocks do, with each token's chosen experts."""
    experts = block.experts
    if has_experts_interface(experts):
        return
    experts.is_transposed = experts.is_concatenated = experts.has_gate = True
    experts.has_bias = False
    experts.config = block.shared_expert.config
    experts._apply_gate = partial(_apply_gate, experts.act_fn)
    experts.forward = partial(grouped_forward, experts)
    use_grouped_experts(experts)
    block.forward = partial(_forward, block)


def _apply_gate(activation: nn.Module, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return activation(gate) * up


def _forward(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    hidden_NH = hidden.flatten(0, -2)
    gates_NE, logits_NE = block.router(hidden_NH)
    gates_NK, chosen_NK = gates_NE.topk(block.top_k)
    # Each of a token's experts has an input of its own, so it goes in as a token that has one expert.
    scaled_NKH = hidden_NH[:, None] * gates_NK[..., None]
    routed = block.experts(scaled_NKH.flatten(0, 1), chosen_NK.reshape(-1, 1), gates_NK.new_ones(gates_NK.numel(), 1))
    return block.shared_expert(hidden_NH) + routed.view_as(scaled_NKH).sum(1), logits_NE
