"""Adapts a transformers router, whose matmul sits in the middle of its forward with no module around it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.errors import UserError


def attach_to_router(router: Any, adapter: Adapter) -> None:
    """Makes the router's forward add `adapter`'s update to its logits."""
    router.adapter = adapter
    router.forward = partial(_adapted_forward, router, router.forward)


def _adapted_forward(router: nn.Module, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    with _AdaptLinear(router) as mode:
        result = forward(*args, **kwargs)
    if mode.num_matmuls != 1:
        raise UserError(f"Cannot adapt {type(router).__name__}: it is not one linear layer. Drop the target 'router'.")
    return result


class _AdaptLinear(TorchFunctionMode):
    """Adds the router's adapter to the result of the `F.linear` call that uses the router's weight."""

    def __init__(self, router: Any) -> None:
        super().__init__()
        self.router = router
        self.num_matmuls = 0

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Matched by shape, since some routers multiply by an fp32 copy of their weight.
        if func is F.linear and len(args) > 1 and args[1].shape == self.router.weight.shape:
            self.num_matmuls += 1
            return self.router.adapter(args[0], result)
        return result
