"""Overriding which experts routers choose, in a transformers or a Megatron model.

Every family picks its experts with one `topk` over them, so that call is all that is intercepted. The gates still come
from the router's own scores, and keep their gradients.

Shapes: T tokens; K experts per token.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lora_bridge.errors import UserError

# Each router, with its number of experts.
Routers = Sequence[tuple[nn.Module, int]]


@contextmanager
def choosing_experts(routers: Routers, method: str, choose: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
    """`method` is where a router chooses. `choose` gets the router's index and its own [T, K] choice."""
    own_methods = [vars(router).get(method) for router, _ in routers]  # an adapted router has a forward of its own
    for index, (router, num_experts) in enumerate(routers):
        setattr(router, method, partial(_intercepted, getattr(router, method), num_experts, partial(choose, index)))
    try:
        yield
    finally:
        for (router, _), own in zip(routers, own_methods, strict=True):
            if own is None:
                delattr(router, method)
            else:
                setattr(router, method, own)


def _intercepted(method: Callable, num_experts: int, choose: Callable, /, *args: Any, **kwargs: Any) -> Any:
    with _InterceptTopK(num_experts, choose) as mode:
        result = method(*args, **kwargs)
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
