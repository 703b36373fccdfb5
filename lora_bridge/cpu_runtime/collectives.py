"""Provides the collectives that Megatron relies on and that NCCL supports but gloo does not."""

import threading
from typing import Any

import torch
import torch.distributed as dist

_SHORT_MESSAGE_BYTES = 64  # a tensor's shape, but not the tensor


def all_gather(
    tensor_list: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, async_op: bool = False
) -> dist.Work | None:
    """Does `torch.distributed.all_gather` for parts of unequal size, which expert tensor parallelism sends."""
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


def batch_isend_irecv(operations: list[dist.P2POp]) -> list[dist.Work]:
    """Does `torch.distributed.batch_isend_irecv`, without making the sender of a short message wait for the receiver.

    NCCL buffers those, while a gloo send ends only once the peer receives. The interleaved pipeline schedule relies
    on the buffer when it sends shapes ahead of tensors, and would deadlock without it.
    """
    awaited = []
    for operation in operations:
        buffered = operation.op is dist.isend and operation.tensor.nbytes <= _SHORT_MESSAGE_BYTES
        tensor = operation.tensor.clone() if buffered else operation.tensor
        work: Any = operation.op(tensor, operation.peer, group=operation.group, tag=operation.tag)
        if buffered:
            threading.Thread(target=work.wait, daemon=True).start()  # gloo abandons a send that nobody holds
        else:
            awaited.append(work)
    return awaited
