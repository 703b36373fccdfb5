"""Adapts a transformers router, whose matmul sits in the middle of its forward with no module around it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.errors import UserError
from lora_bridge.models.bare_weights import AdaptLinear


def attach_to_router(router: Any, adapter: Adapter) -> None:
    """Makes the router's forward add `adapter`'s update to its logits."""
    router.adapter = adapter
    router.forward = partial(_adapted_forward, router, router.forward)


def _adapted_forward(router: Any, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    # Matched by shape, since some routers multiply by an fp32 copy of their weight.
    with AdaptLinear(router.adapter, lambda weight: weight.shape == router.weight.shape) as mode:
        result = forward(*args, **kwargs)
    if mode.num_matmuls != 1:
        raise UserError(f"Cannot adapt {type(router).__name__}: it is not one linear layer. Drop the target 'router'.")
    return result
