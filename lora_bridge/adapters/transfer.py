"""Moves values between a model's (possibly sharded) adapters and the unsharded `AdapterWeights`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.adapters.layout import FACTORS, Factor, FactorLayout
from lora_bridge.adapters.weights import AdapterWeights, Factors
from lora_bridge.distributed import ALONE, World, collective_device
from lora_bridge.errors import UserError

# Picks a tensor shaped like a parameter: its value, its gradient or an optimizer moment.
ValueOf = Callable[[nn.Parameter], Tensor]
_Part = tuple[FactorLayout, Factor]
_Tensor = TypeVar("_Tensor", bound=Tensor)

# Parts travel in messages of about this many elements: few collectives, and little spare device memory.
_MESSAGE_ELEMENTS = 2**23


def collect_weights(adapters: Sequence[Adapter], *, sharded: bool, value_of: ValueOf = Tensor.detach) -> AdapterWeights:
    """Returns a copy of the whole adapter on the CPU, in fp32. If `sharded`, every rank must call it, and gets all."""
    local = {
        (adapter.layout, factor): whole_value(_unflattened(adapter, factor, value_of(adapter.factor(factor))))
        for adapter in adapters
        for factor in FACTORS
    }
    weights: AdapterWeights = {}
    world = World.current() if sharded else ALONE
    for (layout, factor), value in _parts_of_all_ranks(local, world) if world.size > 1 else local.items():
        for projection in layout.projections:
            if projection.name not in weights:
                a, b = (
                    torch.empty(layout.whole_shape(f, projection), dtype=torch.float32, device="cpu") for f in FACTORS
                )
                weights[projection.name] = Factors(projection, layout.plans[projection.name], a, b)
        layout.place(factor, value.cpu().float(), {name: weights[name].factor(factor) for name in layout.plans})
    return weights


def local_values(adapters: Sequence[Adapter], weights: AdapterWeights) -> Iterator[tuple[nn.Parameter, Tensor]]:
    """Yields each parameter, with its part of `weights`."""
    for adapter in adapters:
        for factor in FACTORS:
            wholes = {name: weights[name].factor(factor) for name in adapter.layout.plans}
            yield _unflattened(adapter, factor, adapter.factor(factor)), adapter.layout.take(factor, wholes)


def assign_weights(adapters: Sequence[Adapter], weights: AdapterWeights) -> None:
    """Copies this rank's part of `weights` into the adapters' parameters."""
    for parameter, value in local_values(adapters, weights):
        copy_into(parameter, value)


def is_dtensor(tensor: Tensor) -> bool:
    """Says whether FSDP2 has spread `tensor` over ranks. It goes by an attribute, since the class is slow to import."""
    return hasattr(tensor, "device_mesh")


def whole_value(tensor: Any) -> Tensor:
    """Returns `tensor`, detached. If FSDP2 has spread it over ranks, all of them must call this, and it is gathered."""
    return tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.detach()


@torch.no_grad()
def copy_into(parameter: Any, value: Tensor) -> None:
    """Overwrites `parameter` with `value` or, under FSDP2, this rank's shard with its part of `value`."""
    if is_dtensor(parameter):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
        parameter.to_local().copy_(value.to_local())
    else:
        parameter.copy_(value)


def _unflattened(adapter: Adapter, factor: Factor, value: _Tensor) -> _Tensor:
    """Returns `value`, after refusing one that a trainer has flattened, and of which this rank has only a piece."""
    if value.shape != adapter.layout.local_shape(factor):
        raise UserError(
            "FSDP1 or DeepSpeed's ZeRO-3 has flattened the adapter. Save it with Trainer.save_model, or call this "
            "inside FSDP.summon_full_params or deepspeed.zero.GatheredParameters. FSDP2 needs neither."
        )
    return value


def _parts_of_all_ranks(local: dict[_Part, Tensor], world: World) -> Iterator[tuple[_Part, Tensor]]:
    """Yields each distinct shard of a factor once, broadcast by the lowest rank that holds it.

    The values share one buffer, so use each before asking for the next.
    """
    mine = {layout.part_key(factor): value for (layout, factor), value in local.items()}
    buffer = torch.empty(0, dtype=torch.float32, device=collective_device())
    seen: set[object] = set()
    for sender, parts in enumerate(world.gather(list(local))):
        fresh = [(layout, factor) for layout, factor in parts if layout.part_key(factor) not in seen]
        seen.update(layout.part_key(factor) for layout, factor in fresh)
        for message in _messages(fresh):
            sizes = [_size(part) for part in message]
            if len(buffer) < sum(sizes):
                buffer = buffer.new_empty(sum(sizes))
            flat = buffer[: sum(sizes)]
            if sender == world.rank:
                for (layout, factor), place in zip(message, flat.split(sizes), strict=True):
                    place.copy_(mine[layout.part_key(factor)].flatten())
            dist.broadcast(flat, sender)
            for (layout, factor), value in zip(message, flat.cpu().split(sizes), strict=True):
                yield (layout, factor), value.view(layout.local_shape(factor))


def _size(part: _Part) -> int:
    layout, factor = part
    return torch.Size(layout.local_shape(factor)).numel()


def _messages(parts: list[_Part]) -> Iterator[list[_Part]]:
    """Groups parts into messages of about `_MESSAGE_ELEMENTS` elements."""
    message = []
    elements = 0
    for part in parts:
        message.append(part)
        elements += _size(part)
        if elements >= _MESSAGE_ELEMENTS:
            yield message
            message = []
            elements = 0
    if message:
        yield message
