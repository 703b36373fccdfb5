"""Dropout whose mask agrees across the ranks that share an input, and under recompute."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from lora_bridge.distributed import World


def dropout(x: Tensor, probability: float, same_input_group: ProcessGroup | None) -> Tensor:
    """Returns `x` with entries dropped and the rest scaled up. The ranks of `same_input_group` drop the same ones."""
    # One draw from the CPU generator, which every recompute restores. Drawing the mask itself from a shared stream
    # would move that stream by the number of tokens, which differs between expert-parallel ranks.
    seed = torch.randint(2**62, (1,), device="cpu")
    seed += World.current().rank
    if same_input_group is not None:
        seed = seed.to(x.device)
        dist.broadcast(seed, dist.get_global_rank(same_input_group, 0), group=same_input_group)
    generator = torch.Generator(x.device).manual_seed(int(seed))
    keep = torch.rand(x.shape, device=x.device, generator=generator) >= probability
    return x * keep / (1 - probability)
