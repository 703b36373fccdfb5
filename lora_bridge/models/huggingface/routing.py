"""Recording the experts that a model's routers choose, and making them choose the same again.

Every family picks its experts with one `topk` over them, so that call is all that is intercepted. The gates still come
from the router's own scores, and keep their gradients.

Shapes: T tokens; Y routers; E experts; K experts per token.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.experts import has_experts_interface

# (the router's number, the experts that it would choose) -> the experts to use
_Choose = Callable[[int, Tensor], Tensor]


@contextmanager
def recorded_routes(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yields a list that gets each router's [T, K] choices."""
    chosen: list[Tensor] = []

    def record(_: int, experts_TK: Tensor) -> Tensor:
        chosen.append(experts_TK)
        return experts_TK

    with _choosing(model, record):
        yield chosen


def replayed_routes(model: nn.Module, routes_TYK: Tensor) -> AbstractContextManager[None]:
    """With recompute, the backward pass must be inside this context too."""
    return _choosing(model, lambda router, own_TK: routes_TYK[:, router].long().reshape(own_TK.shape))


def find_routers(model: nn.Module) -> list[tuple[nn.Module, int]]:
    """Each router, with its number of experts."""
    routers = []
    # Only each layer's children are looked at: this runs for every sampled token.
    for layer in getattr(model.base_model, "layers", ()):
        for block in layer.children():
            experts: Any = getattr(block, "experts", None)
            router = getattr(block, "router", None) or getattr(block, "gate", None)
            if router is not None and has_experts_interface(experts):
                routers.append((router, len(experts.down_proj)))
    if not routers:
        raise UserError(f"{type(model).__name__} has no routers to replay. Set grpo.routing_replay=false.")
    return routers


@contextmanager
def _choosing(model: nn.Module, choose: _Choose) -> Iterator[None]:
    routers = find_routers(model)
    own_forwards = [vars(router).get("forward") for router, _ in routers]  # an adapted router has one
    for index, (router, num_experts) in enumerate(routers):
        router.forward = partial(_forward, router.forward, num_experts, partial(choose, index))
    try:
        yield
    finally:
        for (router, _), forward in zip(routers, own_forwards, strict=True):
            if forward is None:
                del router.forward
            else:
                router.forward = forward


def _forward(forward: Callable, num_experts: int, choose: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    with _InterceptTopK(num_experts, choose) as mode:
        result = forward(*args, **kwargs)
    if mode.num_calls != 1:
        raise UserError("This model's routers do not choose by one top-k. Set grpo.routing_replay=false.")
    return result


class _InterceptTopK(TorchFunctionMode):
    def __init__(self, num_experts: int, choose: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.num_experts, self.choose, self.num_calls = num_experts, choose, 0

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Routers that first pick groups of experts call topk on narrower scores as well.
        if func not in (torch.topk, Tensor.topk) or args[0].dim() != 2 or args[0].shape[1] != self.num_experts:
            return result
        self.num_calls += 1
        experts_TK = self.choose(result.indices)
        return torch.return_types.topk((args[0].gather(1, experts_TK), experts_TK))
