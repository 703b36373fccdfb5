"""Sees through what a user's trainer wraps a transformers model in: DDP, FSDP, torch.compile and recompute."""

import sys

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

# The attributes under which wrappers of single layers hold the layer. They are no part of its name.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def unwrapped(model: nn.Module) -> nn.Module:
    """Returns the model inside any wrappers of the whole of it."""
    if isinstance(model, DataParallel | DistributedDataParallel):
        return unwrapped(model.module)
    inner = next((child for name, child in model.named_children() if name in _WRAPPED), None)
    return model if inner is None else unwrapped(inner)


def plain_name(name: str) -> str:
    """Returns a module's or a parameter's dotted name as it is without wrappers."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def plain_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the model's modules by their plain names. A wrapper gives way to the layer that it wraps."""
    return {plain_name(name): module for name, module in unwrapped(model).named_modules()}


def plain_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {plain_name(name): parameter for name, parameter in unwrapped(model).named_parameters()}


def has_ddp(model: nn.Module) -> bool:
    return any(isinstance(module, DistributedDataParallel) for module in model.modules())


def reshard(model: nn.Module) -> None:
    """Makes FSDP2 drop the gathered parameters that a forward pass has left, since writes to those would be lost."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
