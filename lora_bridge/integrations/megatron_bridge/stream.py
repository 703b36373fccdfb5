"""Turns the adapter into a stream of named tensors, in the format of the program that a host sends it to."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from torch import Tensor, nn
from transformers import PreTrainedConfig

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.distributed import gather_objects
from lora_bridge.errors import UserError
from lora_bridge.families import Family, family_of
from lora_bridge.families.names import FUSED_EXPERT_PARTS, megatron_paths
from lora_bridge.formats.consumers import consumer_for
from lora_bridge.formats.consumers.bridge import bridge_tensors
from lora_bridge.formats.export import consumer_tensors
from lora_bridge.formats.peft import KEY_PREFIX
from lora_bridge.formats.reshaping import common_rank_and_alpha
from lora_bridge.models.adapted import adapters_of
from lora_bridge.models.megatron.checkpointing import unwrapped
from lora_bridge.spec import layer_pattern

StreamFormat = Literal["bridge", "vllm", "sglang"]


@dataclass(frozen=True)
class ExportTarget:
    """The program that gets the tensors of `export_adapter_weights`, and what it expects of them.

    Hosts announce one `rank` and one `alpha` to it, so every projection is resized to those.
    """

    format: Any = "bridge"  # a StreamFormat; None if the host could not tell
    rank: int | None = None
    alpha: float | None = None
    shared_outer: bool = False
    # miles unpacks (name, tensor, Megatron's name).
    wants_triples: bool = False
    # The base model's transformers config, if a server will load the stream. What it cannot load is refused at start.
    served_config: PreTrainedConfig | None = None
    # False if the server was started without room for both of the experts' projections.
    takes_experts: bool = True


def set_export_target(chunks: Sequence[nn.Module], target: ExportTarget) -> None:
    """Records `target` on the model, after refusing adapters that it could not load. Every rank must call it.

    It is kept on the model because hosts export through a bridge that never sees the PEFT object.
    """
    if target.served_config is not None:
        for reason in filter(None, gather_objects(next(_unsupported_reasons(chunks, target), None))):
            raise UserError(reason)
    vars(unwrapped(chunks[0]))["_lora_bridge_export_target"] = target


def export_target_of(chunks: Sequence[nn.Module]) -> ExportTarget:
    """Returns the target that was set on the model, or by default Bridge's own format."""
    return getattr(unwrapped(chunks[0]), "_lora_bridge_export_target", ExportTarget())


def adapter_tensors(
    weights: AdapterWeights, target: ExportTarget, config: PreTrainedConfig
) -> Iterator[tuple[str, Tensor]]:
    """Yields the adapter's tensors for `target`. It converts layer by layer, to avoid a copy of the whole adapter."""
    rank, alpha = common_rank_and_alpha(weights, target.rank, target.alpha)
    for _, names in groupby(sorted(weights, key=_layer_number), key=_layer_number):
        layer = {name: weights[name] for name in names}
        if target.format == "bridge":
            tensors = bridge_tensors(layer, family_of(config), rank=rank, alpha=alpha)
        else:
            options: dict[str, Any] = {"rank": rank, "alpha": alpha, "shared_outer": target.shared_outer}
            tensors, _ = consumer_tensors(layer, target.format, config, **options)
        yield from ((key.removeprefix(KEY_PREFIX), tensor) for key, tensor in tensors.items())


def megatron_name(key: str, family: Family) -> str:
    """Returns the name of the parameter that an exported tensor comes from, in a GPTModel without a pipeline."""
    module, _, factor = key.removesuffix(".weight").rpartition(".lora_")
    module = re.sub(r"\.experts\.\d+\.", ".experts.", module)
    # The keys of PEFT's fused pairs do not name their projection.
    module = re.sub(r"\.experts$", ".experts.down_proj", module).replace(".base_layer", ".gate_up_proj")
    parent, _, leaf = module.rpartition(".")
    leaf, _half = FUSED_EXPERT_PARTS.get(leaf, (leaf, None))
    layer = megatron_paths(f"{parent}.{leaf}", is_router=leaf in family.router_names)[0]
    return f"{layer}.adapter.lora_{factor.lower()}"


def _unsupported_reasons(chunks: Sequence[nn.Module], target: ExportTarget) -> Iterator[str]:
    """Yields a message for each of this rank's adapted projections that the server would not load."""
    server = consumer_for(target.format)
    for adapter in adapters_of(chunks):
        for projection in adapter.layout.projections:
            reason = server.unsupported_reason(projection, target.served_config)
            if (rank := adapter.layout.plans[projection.name].rank) > (target.rank or rank):
                reason = f"it is started for rank {target.rank}, and this adapter has {rank}"
            if projection.num_experts and not target.takes_experts:
                reason = "it adapts experts only if gate_proj, up_proj and down_proj are all targets"
            if reason:
                yield f"{server.name} cannot serve {layer_pattern(projection.name)}: {reason}."


def _layer_number(name: str) -> int:
    return int(name.split(".")[2])  # model.layers.N
