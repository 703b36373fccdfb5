"""Recording the experts that a transformers model's routers choose, and making them choose the same again.

Shapes: T tokens; Y routers; K experts per token.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor

from lora_bridge.errors import UserError
from lora_bridge.families import family_of
from lora_bridge.models.huggingface.experts import expert_weights, has_experts_interface
from lora_bridge.models.huggingface.language_model import decoder_of
from lora_bridge.models.routing import Routers, choosing_experts


@contextmanager
def recorded_routes(model: Any) -> Iterator[list[Tensor]]:
    """Yields a list that gets each router's [T, K] choices."""
    chosen: list[Tensor] = []

    def record(_: int, experts_TK: Tensor) -> Tensor:
        chosen.append(experts_TK)
        return experts_TK

    with choosing_experts(find_routers(model), "forward", record):
        yield chosen


def replayed_routes(model: Any, routes_TYK: Tensor) -> AbstractContextManager[None]:
    """Makes the routers choose these experts. With recompute, the backward pass must be inside this context too."""
    return choosing_experts(find_routers(model), "forward", lambda router, _: routes_TYK[:, router].long())


def find_routers(model: Any) -> Routers:
    """Returns each layer's router with its number of experts, and refuses a model that has none."""
    routers = []
    router_names = family_of(model.config).router_names
    for block in decoder_of(model).modules():
        experts: Any = getattr(block, "experts", None)
        router = next((getattr(block, name) for name in router_names if hasattr(block, name)), None)
        if router is not None and has_experts_interface(experts):
            routers.append((router, expert_weights(experts)["down_proj"].shape[0]))
    if not routers:
        raise UserError(f"{type(model).__name__} has no routers to replay. Set grpo.routing_replay=false.")
    return routers
