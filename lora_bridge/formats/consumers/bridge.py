"""Megatron-Bridge's own stream of adapter tensors, which `export_adapter_weights` yields. It is never a folder."""

from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.families import Family
from lora_bridge.formats.files import copied
from lora_bridge.formats.peft import factor_pair
from lora_bridge.formats.reshaping import resized, split_per_expert


def bridge_tensors(weights: AdapterWeights, family: Family, *, rank: int, alpha: float) -> dict[str, Tensor]:
    """Returns a copy of the factors at one rank and alpha, with one pair for each tensor of the base checkpoint.

    So experts are split one by one, unless the family has them only fused. Those stay stacked, in their own row order.
    """
    tensors: dict[str, Tensor] = {}
    for name, trained in weights.items():
        factors = resized(trained, rank, alpha / rank)
        if not factors.projection.num_experts:
            tensors |= factor_pair(name, factors.a, factors.b)
        elif family.per_expert_names is None:
            tensors |= factor_pair(name, factors.per_expert("a"), factors.per_expert("b"))
        else:
            for module, a, b in split_per_expert(factors, family):
                tensors |= factor_pair(module, a, b)
    return copied(tensors)
