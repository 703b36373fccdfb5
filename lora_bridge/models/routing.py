"""Overriding which experts routers choose, in a transformers or a Megatron model.

Every family picks its experts with one `topk` over them, so that call is all that is intercepted. The gates still come
from the router's own scores, and keep their gradients.

Shapes: T tokens; K experts per token.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
    """Lets `choose` replace what each router picks in `method`, given the router's index and its own [T, K] choice."""
    with ExitStack() as stack:
        for index, (router, num_experts) in enumerate(routers):
            stack.enter_context(
                wrapped_method(router, method, partial(_intercepted, num_experts, partial(choose, index)))
            )
        yield


@contextmanager
def wrapped_method(module: nn.Module, name: str, wrapper: Callable) -> Iterator[None]:
    """Sends calls of this one module's method to `wrapper`, with the method as the first argument."""
    own = vars(module).get(name)  # an adapted router already has a forward of its own
    setattr(module, name, partial(wrapper, getattr(module, name)))
    try:
        yield
    finally:
        if own is None:
            delattr(module, name)
        else:
            setattr(module, name, own)


def _intercepted(num_experts: int, choose: Callable, method: Callable, /, *args: Any, **kwargs: Any) -> Any:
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
