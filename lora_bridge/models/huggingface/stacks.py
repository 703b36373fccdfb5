"""Finds a transformers model's stacks of expert weights, to put packed ones in their place or to run them in chunks.

Shapes: E experts; O output features; I input features.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.experts import (
    expert_weights,
    experts_unsupported_reason,
    has_experts_interface,
    use_grouped_experts,
)
from lora_bridge.models.huggingface.scaled_inputs import group_scaled_experts
from lora_bridge.ops.frozen import PackedStack
from lora_bridge.quant.methods import part_rows


@dataclass(frozen=True)
class StackSlot:
    """The place of one projection's weights in a module of experts."""

    experts: Any
    leaf: str

    @property
    def weight_EOI(self) -> Tensor | PackedStack:
        return expert_weights(self.experts)[self.leaf]

    @property
    def shape(self) -> torch.Size:
        return self.weight_EOI.shape

    @property
    def part_rows(self) -> int:
        return part_rows(self.leaf, self.shape[1])

    def oriented(self, stack: Tensor) -> Tensor:
        """Views a stack that lies as the module holds it as [E, O, I], or the other way round."""
        return stack.mT if self.experts.is_transposed else stack

    def hold(self, stack: PackedStack) -> None:
        """Replaces the parameter by a packed stack, which only our experts implementation can use."""
        delattr(self.experts, self.leaf)
        setattr(self.experts, self.leaf, stack)
        use_grouped_experts(self.experts)


def stack_slots(model: nn.Module) -> dict[str, StackSlot]:
    """Returns every stack that our experts implementation can run, by its parameter's name."""
    group_scaled_experts(model)
    return {
        f"{name}.{leaf}": StackSlot(module, leaf)
        for name, module in model.named_modules()
        if has_experts_interface(module) and experts_unsupported_reason(module) is None
        for leaf in expert_weights(module)
    }


def chunk_experts(model: nn.Module, chunk_tokens: int) -> None:
    """Makes every layer's experts run on `chunk_tokens` tokens at a time."""
    slots = stack_slots(model)
    if not slots:
        raise UserError(
            f"{type(model).__name__} has no experts that lora_bridge runs. Set train.expert_chunk_tokens=null."
        )
    for slot in slots.values():
        use_grouped_experts(slot.experts)
        slot.experts.chunk_tokens = chunk_tokens
