"""What NCCL can do and gloo cannot."""

from typing import Any

import torch
import torch.distributed as dist


def all_gather(
    tensor_list: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, async_op: bool = False
) -> dist.Work | None:
    """`torch.distributed.all_gather` for parts of unequal size, as the tokens of expert tensor parallelism are."""
    sizes = [part.numel() for part in tensor_list]
    if len(set(sizes)) == 1:
        return dist.all_gather(tensor_list, tensor, group=group, async_op=async_op)

    padded = tensor.new_zeros(max(sizes))
    padded[: tensor.numel()] = tensor.detach().flatten()
    gathered = [torch.empty_like(padded) for _ in sizes]
    work = dist.all_gather(gathered, padded, group=group, async_op=True)
    work.wait()
    for part, received in zip(tensor_list, gathered, strict=True):
        part.data.copy_(received[: part.numel()].view_as(part))
    return work if async_op else None
