"""The adapter as a stream of named tensors, in the layout that its receiver reads."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from torch import Tensor, nn

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.distributed import gather_objects
from lora_bridge.errors import UserError
from lora_bridge.formats.export import consumer_tensors
from lora_bridge.formats.files import copied
from lora_bridge.formats.names import split_gate_up
from lora_bridge.formats.peft import KEY_PREFIX, pair
from lora_bridge.formats.serving import (
    SERVER_NAMES,
    common_size,
    resized,
    unsupported_reason,
    vllm_expert_leaves,
    vllm_name,
)
from lora_bridge.models.adapted import adapters_of
from lora_bridge.models.megatron.checkpointing import unwrapped
from lora_bridge.spec import layer_pattern

StreamFormat = Literal["bridge", "vllm", "sglang"]

_MEGATRON_LAYERS = (
    (r"\.self_attn\.[qkv]_proj", "self_attention.linear_qkv"),
    (r"\.self_attn\.o_proj", "self_attention.linear_proj"),
    (r"\.experts(\.\d+)?\.(gate_|up_|w1|w3|base_layer)", "mlp.experts.linear_fc1"),
    (r"\.experts\.", "mlp.experts.linear_fc2"),
    (r"\.shared_experts?\.down_proj", "mlp.shared_experts.linear_fc2"),
    (r"\.shared_experts?\.", "mlp.shared_experts.linear_fc1"),
    (r"\.down_proj", "mlp.linear_fc2"),
    (r"\.(gate|up)_proj", "mlp.linear_fc1"),
    (r"\.(gate|router)\.", "mlp.router"),
)


@dataclass(frozen=True)
class Receiver:
    """Who reads `export_adapter_weights`. Hosts tell it one `rank` and one `alpha`, so the tensors are made to fit."""

    format: Any = "bridge"  # a StreamFormat; None if the host could not tell
    rank: int | None = None
    alpha: float | None = None
    shared_outer: bool = False
    # miles unpacks (name, tensor, Megatron's name).
    wants_triples: bool = False
    # The base model's transformers config, if a server will load the stream. What it cannot load is refused at start.
    served_config: Any = None
    # False if the server was started without room for both of the experts' projections.
    takes_experts: bool = True


def set_receiver(chunks: Sequence[nn.Module], receiver: Receiver) -> None:
    """Kept on the model, since hosts export through a bridge that never sees the PEFT object."""
    if receiver.served_config is not None:
        for reason in filter(None, gather_objects(next(_obstacles(chunks, receiver), None))):
            raise UserError(reason)
    vars(unwrapped(chunks[0]))["_lora_bridge_receiver"] = receiver


def receiver_of(chunks: Sequence[nn.Module]) -> Receiver:
    return getattr(unwrapped(chunks[0]), "_lora_bridge_receiver", Receiver())


def adapter_tensors(weights: AdapterWeights, receiver: Receiver, config: Any) -> Iterator[tuple[str, Tensor]]:
    """Layer by layer, so that no second copy of the whole adapter is made."""
    rank, alpha = common_size(weights, receiver.rank, receiver.alpha)
    for _, names in groupby(sorted(weights, key=_layer_number), key=_layer_number):
        layer = {name: weights[name] for name in names}
        if receiver.format == "bridge":
            tensors = _bridge_tensors({name: resized(f, rank, alpha / rank) for name, f in layer.items()}, config)
        else:
            options: dict[str, Any] = {"rank": rank, "alpha": alpha, "shared_outer": receiver.shared_outer}
            tensors, _ = consumer_tensors(layer, receiver.format, config, **options)
        yield from ((key.removeprefix(KEY_PREFIX), tensor) for key, tensor in tensors.items())


def megatron_name(key: str) -> str:
    """The factor that an exported tensor comes from, under the name it has in a GPTModel without a pipeline."""
    layer = next(name for pattern, name in _MEGATRON_LAYERS if re.search(pattern, key))
    return f"decoder.layers.{_layer_number(key)}.{layer}.adapter.lora_{'a' if '.lora_A.' in key else 'b'}"


def _obstacles(chunks: Sequence[nn.Module], receiver: Receiver) -> Iterator[str]:
    for adapter in adapters_of(chunks):
        for projection in adapter.layout.projections:
            reason = unsupported_reason(receiver.format, projection, receiver.served_config)
            if (rank := adapter.layout.plans[projection.name].rank) > (receiver.rank or rank):
                reason = f"it is started for rank {receiver.rank}, and this adapter has {rank}"
            if projection.num_experts and not receiver.takes_experts:
                reason = "it adapts experts only if gate_proj, up_proj and down_proj are all targets"
            if reason:
                yield f"{SERVER_NAMES[receiver.format]} cannot serve {layer_pattern(projection.name)}: {reason}."


def _bridge_tensors(weights: AdapterWeights, config: Any) -> dict[str, Tensor]:
    """One pair for each tensor of the checkpoint, so that B·A has that tensor's rows."""
    tensors: dict[str, Tensor] = {}
    leaves = vllm_expert_leaves(config.model_type)
    for name, factors in weights.items():
        if not factors.projection.num_experts:
            tensors |= pair(name, factors.a, factors.b)
        elif leaves is None:
            tensors |= pair(name, factors.per_expert("a"), factors.per_expert("b"))
        else:
            block, _, leaf = vllm_name(factors.projection, config.model_type).rpartition(".")
            for expert, (a, b) in enumerate(zip(factors.per_expert("a"), factors.per_expert("b"), strict=True)):
                halves = zip(leaves[:2], split_gate_up(b, interleaved=False), strict=True)
                for part, rows in [(leaves[2], b)] if leaf == "down_proj" else halves:
                    tensors |= pair(f"{block}.{expert}.{part}", a, rows)
    return copied(tensors)


def _layer_number(name: str) -> int:
    return int(name.split(".")[2])  # model.layers.N
