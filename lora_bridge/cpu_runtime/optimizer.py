"""Implements the multi-tensor TE kernels that Megatron's optimizer uses. `skip_flag` is a one-element overflow flag."""

import torch
from torch import Tensor

from lora_bridge.cpu_runtime.missing import refuse


def l2_norm(
    chunk_size: int, skip_flag: Tensor, tensor_lists: list[list[Tensor]], per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """Returns the norm of all the tensors together, and each one's own if asked."""
    norms = torch.stack([torch.linalg.vector_norm(tensor.data, dtype=torch.float64) for tensor in tensor_lists[0]])
    return norms.norm().float().reshape(1), norms.float() if per_tensor else norms.new_empty(0)


def scale(chunk_size: int, skip_flag: Tensor, tensor_lists: list[list[Tensor]], factor: float | Tensor) -> None:
    """Writes each tensor of the first list, times `factor`, into the second, and flags values that are not finite."""
    for source, target in zip(*tensor_lists, strict=True):
        if not source.isfinite().all():
            skip_flag.fill_(1)
        target.data.copy_(source.data.float() * float(factor))


def adam(
    chunk_size: int,
    skip_flag: Tensor,
    tensor_lists: list[list[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    decoupled_decay: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """Takes one Adam or AdamW step in place. `tensor_lists` holds the gradients, the parameters and the two moments."""
    if len(tensor_lists) != 4:
        refuse("multi_tensor_adam with master weights inside the optimizer")
    correction1, correction2 = (1 - beta1**step, 1 - beta2**step) if bias_correction else (1, 1)
    for tensors in zip(*tensor_lists, strict=True):
        grad, parameter, mean, square = (tensor.data for tensor in tensors)
        grad, decay = grad.float(), weight_decay * parameter.float()
        if not decoupled_decay:
            grad = grad + decay
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad.square(), 1 - beta2)
        update = (mean / correction1) / ((square / correction2).sqrt() + eps)
        parameter.sub_(lr * (update + decay if decoupled_decay else update))
