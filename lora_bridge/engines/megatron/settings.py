"""The parallel layout, and whether a model can run under it. Imports neither torch nor Megatron."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from lora_bridge.distributed import DEFAULT_TIMEOUT
from lora_bridge.errors import UserError
from lora_bridge.families import family_of

_SIZES = ("tp", "pp", "cp", "ep", "etp", "vpp")
_UNEVEN_PIPELINE_KEYS = {
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "pipeline_model_parallel_layout",
}


@dataclass(frozen=True, kw_only=True)
class MegatronSettings:
    """The parallel layout, and the other settings that only the Megatron engine takes."""

    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    vpp: int = 1
    sequence_parallel: bool = True
    timeout: float = DEFAULT_TIMEOUT
    distributed_optimizer: bool = True
    overlap_grad_reduce: bool = False
    overlap_param_gather: bool = False
    provider: Mapping[str, Any] = field(default_factory=dict)

    @property
    def uses_sequence_parallel(self) -> bool:
        return self.sequence_parallel and self.tp > 1

    @property
    def is_model_parallel(self) -> bool:
        return any(getattr(self, size) > 1 for size in _SIZES)

    @property
    def splits_unevenly(self) -> bool:
        return self.pp > 1 and bool(_UNEVEN_PIPELINE_KEYS & self.provider.keys())

    def describe(self) -> str:
        return " ".join(f"{size}={getattr(self, size)}" for size in _SIZES if getattr(self, size) > 1) or "unsharded"


@dataclass(frozen=True)
class ModelShape:
    """The sizes and features of a model that decide which parallel layouts can run it."""

    layers: int
    heads: int
    kv_heads: int
    mlp_width: int  # 0 if every layer has experts
    experts: int
    expert_width: int
    has_expert_bias: bool
    has_sinks: bool
    shared_expert_width: int = 0
    delta_net_heads: int = 0  # the key heads of Gated DeltaNet, of which its value heads are a multiple

    @classmethod
    def from_config(cls, config: Any) -> "ModelShape":
        family = family_of(config)
        config = config.get_text_config()
        experts = family.num_experts(config)
        expert_width = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
        has_dense_mlp = not experts or bool(getattr(config, "first_k_dense_replace", 0))
        num_shared_experts = getattr(config, "n_shared_experts", 0)
        return cls(
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
            mlp_width=config.intermediate_size if has_dense_mlp else 0,
            experts=experts,
            expert_width=expert_width if experts else 0,
            has_expert_bias=family.has_expert_bias,
            has_sinks=family.has_attention_sinks,
            shared_expert_width=getattr(config, "shared_expert_intermediate_size", num_shared_experts * expert_width),
            delta_net_heads=getattr(config, "linear_num_key_heads", 0),
        )


def set_environment() -> None:
    """Sets the variable by which Megatron orders its overlapped collectives. CUDA reads it once, when it starts."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")


def check_layout(settings: MegatronSettings, model: ModelShape, world_size: int, *, old_core: bool = False) -> None:
    """Refuses a layout that cannot work, naming the nearest one that can. `old_core` is megatron-core 0.16."""
    if settings.overlap_param_gather and not (settings.distributed_optimizer and settings.overlap_grad_reduce):
        raise UserError("megatron.overlap_param_gather needs megatron.distributed_optimizer and overlap_grad_reduce.")
    faults = layout_faults(settings, model, world_size, old_core)
    if not faults:
        return
    divisors = [size for size in range(1, world_size + 1) if world_size % size == 0]
    candidates = (
        replace(settings, tp=tp, pp=pp, cp=cp, ep=ep, etp=etp, vpp=vpp, sequence_parallel=sequence_parallel)
        for tp, pp in product(divisors, repeat=2)
        if world_size % (tp * pp) == 0
        for cp, ep, etp, vpp in product({settings.cp, 1}, divisors, {settings.etp, tp, 1}, {settings.vpp, 1})
        for sequence_parallel in {settings.sequence_parallel, True}
    )
    working = (candidate for candidate in candidates if not layout_faults(candidate, model, world_size, old_core))
    changes = min((_changes(settings, candidate) for candidate in working), key=lambda found: found[0])[1]
    advice = f"With {world_size} process{'es' * (world_size > 1)}, this would work: {changes}."
    needed = next(n for n in range(1, 2**20) if not _process_faults(settings, n))
    if not layout_faults(settings, model, needed, old_core):
        advice += f" Or keep the layout, and start {needed} processes (torchrun --nproc-per-node {needed})."
    raise UserError(f"The layout {settings.describe()} cannot work: {'; '.join(faults)}. {advice}")


def _changes(old: MegatronSettings, new: MegatronSettings) -> tuple[tuple[int, int], str]:
    """Returns how far `new` is from `old`, and the overrides that lead there."""
    keys = [key for key in (*_SIZES, "sequence_parallel") if getattr(old, key) != getattr(new, key)]
    distance = (len(keys), sum(abs(getattr(old, key) - getattr(new, key)) for key in keys))
    return distance, " ".join(f"parallel.{key}={str(getattr(new, key)).lower()}" for key in keys)


def _process_faults(s: MegatronSettings, world_size: int) -> list[str]:
    products = {"tp x pp x cp": s.tp * s.pp * s.cp, "etp x ep x pp": s.etp * s.ep * s.pp}
    return [
        f"the number of processes, {world_size}, is not a multiple of {name} = {size}"
        for name, size in products.items()
        if world_size % size
    ]


def layout_faults(s: MegatronSettings, model: ModelShape, world_size: int, old_core: bool) -> list[str]:
    """Returns a phrase for each rule that the parallel layout breaks."""
    rules = [
        (model.heads % s.tp, f"tp does not divide the {model.heads} attention heads"),
        (
            model.kv_heads % s.tp and s.tp % model.kv_heads,
            f"tp neither divides the {model.kv_heads} key-value heads nor is a multiple of them",
        ),
        (
            model.has_sinks and s.cp > 1 and model.kv_heads % (s.tp * s.cp),
            f"with attention sinks, tp x cp must divide the {model.kv_heads} key-value heads",
        ),
        (
            model.delta_net_heads % (s.tp * s.cp),
            f"tp x cp must divide the {model.delta_net_heads} key heads of Gated DeltaNet, which both split",
        ),
        (
            model.shared_expert_width % s.tp,
            f"tp does not divide the shared expert's width of {model.shared_expert_width}",
        ),
        (model.mlp_width % s.tp, f"tp does not divide the MLP width of {model.mlp_width}"),
        (
            not s.splits_unevenly and model.layers % (s.pp * s.vpp),
            f"pp x vpp does not divide the {model.layers} layers",
        ),
        (s.vpp > 1 and s.pp == 1, "vpp needs pp above 1"),
        (not model.experts and s.ep * s.etp > 1, "ep and etp need a model with experts"),
        (model.experts % s.ep, f"ep does not divide the {model.experts} experts"),
        (model.expert_width % s.etp, f"etp does not divide the expert width of {model.expert_width}"),
        (model.has_expert_bias and s.etp > 1, "Megatron cannot split experts that have biases (gpt-oss) by etp"),
        (model.experts and s.tp > 1 and not s.sequence_parallel, "experts under tp need sequence parallelism"),
        (
            old_core and model.experts and s.ep == 1 and s.etp != s.tp,
            "megatron-core 0.16 reduces expert gradients over the wrong group when ep is 1 and etp differs from tp",
        ),
    ]
    return _process_faults(s, world_size) + [fault for is_broken, fault in rules if is_broken]
