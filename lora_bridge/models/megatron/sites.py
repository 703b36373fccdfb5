"""The adaptable layers of a Megatron model, found by walking its modules whatever its class."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from lora_bridge.adapters.adapter import Adapter, find_adapters
from lora_bridge.adapters.layout import FACTORS, LayerLayout
from lora_bridge.adapters.sharding import Sharding
from lora_bridge.distributed import gather_objects
from lora_bridge.models.megatron import checkpointing, layers, naming, wrapping
from lora_bridge.models.megatron.naming import Shard, Split
from lora_bridge.models.sites import ModelSites, Site
from lora_bridge.spec import Projection, Role

# Settings under which a layer's forward is bypassed, or its rows are not where the adapter would put them.
_UNSUPPORTED_SETTINGS = (
    "attention_output_gate",
    "cuda_graph_impl",  # a replayed graph would not notice that the adapters are disabled
    "moe_latent_size",
    "moe_megakernel_backend",
    "moe_mlp_glu_interleave_size",
    "use_grouped_gemm_for_shared_expert",
    "use_transformer_engine_op_fuser",
)


@dataclass(frozen=True)
class _Found:
    """A module, its dotted path from some root, and its ancestors, nearest first."""

    module: Any
    path: str
    owners: tuple[nn.Module, ...]

    def walk(self) -> Iterator["_Found"]:
        yield self
        for name, child in self.module.named_children():
            path = f"{self.path}.{name}" if self.path else name
            yield from _Found(child, path, (self.module, *self.owners)).walk()


def find_sites(chunks: list[nn.Module]) -> ModelSites:
    everything = [found for chunk in chunks for found in _Found(chunk, "", ()).walk()]
    blocks = [found for found in everything if _is_transformer_layer(found.module)]
    if blocks:
        sites = [site for block in blocks if _is_language_layer(block) for site in _block_sites(block)]
    elif any(hasattr(chunk, "pre_process") for chunk in chunks):  # a pipeline stage with no layers
        sites = []
    else:
        sites = [_bare_site(found) for found in everything if layers.linear_weight(found.module) is not None]

    local = [projection for site in sites for projection in site.layout.projections]
    projections = {projection.name: projection for theirs in gather_objects(local) for projection in theirs}
    in_order = sorted(projections.values(), key=_layer_number)
    embeddings = [found.module for found in everything if hasattr(found.module, "word_embeddings")]
    is_wrapped = any(hasattr(chunk, "ddp_config") for chunk in chunks)
    if is_wrapped:
        unsupported_reason = (
            "the model is already wrapped in DDP, which would never train it. Inject in a pre-wrap hook."
        )
        sites = [replace(site, unsupported_reason=unsupported_reason) for site in sites]
    return ModelSites(chunks, sites, in_order, partial(_finish, chunks, embeddings))


def _layer_number(projection: Projection) -> int:
    found = re.match(r"model\.layers\.(\d+)\.", projection.name)
    return int(found[1]) if found else 0


def _is_transformer_layer(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("layer_number", "self_attention", "mlp"))


def _is_language_layer(block: _Found) -> bool:
    """Vision towers and multi-token-prediction heads number their layers afresh, and are left alone."""
    return not re.search(r"mtp|vision|visual|audio", block.path)


def _block_sites(block: _Found) -> Iterator[Site]:
    layer = block.module
    index = layer.layer_number - 1
    # A hybrid model spells one Hugging Face layer as two: attention alone, then the MLP alone.
    if not all(any(True for _ in part.parameters()) for part in (layer.self_attention, layer.mlp)):
        index //= 2
    unsupported = next((name for name in _UNSUPPORTED_SETTINGS if _is_on(layer.config, name)), None)
    for found in replace(block, path="").walk():
        site = _site_in_block(found, f"model.layers.{index}", layer.config)
        if site is not None:
            yield (
                replace(site, unsupported_reason=f"the setting {unsupported} is not supported.")
                if unsupported
                else site
            )


def _is_on(config: Any, setting: str) -> bool:
    return getattr(config, setting, None) not in (None, False, "none")


def _site_in_block(found: _Found, prefix: str, config: Any) -> Site | None:
    if found.path == "mlp.router":
        return _router_site(found, prefix, config)
    if layers.linear_weight(found.module) is None or re.search(r"local_experts\.[1-9]", found.path):
        return None
    parent, _, leaf = found.path.rpartition(".")
    mlp_names = {"mlp": "mlp", "mlp.experts": "mlp.experts", "mlp.experts.local_experts.0": "mlp.experts"}
    # Qwen's one gated shared expert is singular; the ungated ones of DeepSeek and GLM are plural.
    is_gated = getattr(found.owners[0], "use_shared_expert_gate", False)
    mlp_names["mlp.shared_experts"] = "mlp.shared_expert" if is_gated else "mlp.shared_experts"
    if leaf in naming.SPLITS and parent == "self_attention":
        layout_of = partial(naming.attention_layout, f"{prefix}.self_attn", leaf, config=config)
    elif leaf in naming.SPLITS and parent in mlp_names:
        layout_of = partial(naming.mlp_layout, f"{prefix}.{mlp_names[parent]}", leaf, config=config)
    else:
        site = _bare_site(replace(found, path=f"{prefix}.{found.path}"))
        return replace(
            site, unsupported_reason="its Hugging Face name is not known, so nothing could load it. Exclude it."
        )

    is_expert = parent.startswith("mlp.experts")
    is_deferred = is_expert or (parent == "mlp.shared_experts" and config.moe_shared_expert_overlap)
    is_duplicated = not is_deferred and _is_duplicated(found.module, leaf, found.owners[0].config)
    split: Split = "none" if is_duplicated else naming.SPLITS[leaf]
    if "local_experts" in parent:
        experts: Any = found.owners[2]
        attach = partial(wrapping.attach_to_sequential_experts, experts, leaf)
        return _linear_site(found, split, is_deferred, len(experts.local_experts), layout_of, attach)
    num_local_experts = found.module.num_gemms if is_expert else 0
    attach = partial(wrapping.attach_to_linear, found.module)
    return _linear_site(found, split, is_deferred, num_local_experts, layout_of, attach)


def _is_duplicated(layer: Any, leaf: str, config: Any) -> bool:
    """A layer that declares no split may still have one, which its caller handles. Its size tells."""
    if layers.declared_split(layer) != "none":
        return False
    in_features, out_features = layers.local_features(layer)
    return (out_features if naming.SPLITS[leaf] == "out" else in_features) == naming.whole_width(leaf, config)


def _bare_site(found: _Found) -> Site:
    """A linear layer outside any transformer layer, under its own path."""
    layer = found.module
    num_local_experts = layer.num_gemms if layers.is_grouped(layer) else 0
    role: Role = "experts" if num_local_experts else "attention" if re.search("att(n|ention)", found.path) else "mlp"
    layout_of = partial(naming.plain_layout, f"{found.path}.weight" if num_local_experts else found.path, role)
    split = layers.declared_split(layer)
    if num_local_experts and split == "none":
        split = naming.SPLITS.get(found.path.rpartition(".")[2], "none")
    attach = partial(wrapping.attach_to_linear, layer)
    return _linear_site(found, split, bool(num_local_experts), num_local_experts, layout_of, attach)


def _linear_site(
    found: _Found,
    split: Split,
    is_deferred: bool,
    num_local_experts: int,
    layout_of: Callable[[Shard], LayerLayout],
    attach: Callable[[Adapter], None],
) -> Site:
    layer, is_expert = found.module, bool(num_local_experts)
    group = layers.tensor_parallel_group(layer, found.owners, is_expert=is_expert)
    expert_group = layers.expert_parallel_group(layer, found.owners) if is_expert else None
    # TE clears a duplicated layer's own flag, though it is given a run of the tokens like any other.
    flags = [
        layer,
        *([getattr(layer, "config", None)] if split == "none" or not hasattr(layer, "sequence_parallel") else []),
    ]
    is_sequence = any(getattr(owner, "sequence_parallel", False) for owner in flags)
    sharding = Sharding(
        split, "deferred" if is_deferred else "sequence" if is_sequence else "replicated", group, expert_group
    )

    index, count = (0, 1) if group is None else (group.rank(), group.size())
    ep_rank, ep_size = (0, 1) if expert_group is None else (expert_group.rank(), expert_group.size())
    experts = range(ep_rank * num_local_experts, (ep_rank + 1) * num_local_experts)
    shard = Shard(*layers.local_features(layer), split, index, count, experts, ep_size * num_local_experts)

    unsupported_reason = None
    if count > 1 and (getattr(layer, "gather_output", False) or not getattr(layer, "input_is_parallel", True)):
        unsupported_reason = "it gathers its output or scatters its input, which is not supported. Exclude it."
    if getattr(layer, "num_virtual_experts", 0):
        unsupported_reason = "virtual experts are not supported."
    weight = layers.linear_weight(layer)
    assert weight is not None
    return Site(layout_of(shard), weight.device, weight.dtype, attach, sharding, unsupported_reason)


def _router_site(found: _Found, prefix: str, config: Any) -> Site:
    router, weight = found.module, found.module.weight
    name = f"{prefix}.mlp.{'router' if naming.is_gpt_oss(config) else 'gate'}"
    projection = Projection(name, "router", weight.shape[1], weight.shape[0], is_module=False)
    group = layers.tensor_parallel_group(router, found.owners, is_expert=False)
    sharding = Sharding("none", "sequence" if config.sequence_parallel else "replicated", group)
    attach = partial(wrapping.attach_to_router, router)
    return Site(LayerLayout.whole(projection), weight.device, weight.dtype, attach, sharding)


def _finish(chunks: Sequence[nn.Module], embeddings: Sequence[nn.Module]) -> None:
    for embedding in embeddings:
        wrapping.keep_backward_alive(embedding)
    for adapter in find_adapters(chunks):
        _tag_for_megatron(adapter)
    for chunk in chunks:
        _freeze_expert_bias(chunk)
    checkpointing.describe_factors_in_checkpoints(chunks)


def _freeze_expert_bias(chunk: nn.Module) -> None:
    """A router's balancing bias belongs to the base, but is a buffer that Megatron updates after every step."""
    for router in chunk.modules():
        if getattr(router, "expert_bias", None) is not None:
            vars(router)["frozen_expert_bias"] = True
            config: Any = router.config
            config.moe_router_bias_update_rate = 0.0  # for releases without that flag


def _tag_for_megatron(adapter: Adapter) -> None:
    """Tells megatron-core's DDP and optimizer how to treat the factors, through the attributes that they read."""
    for factor in FACTORS:
        parameter = adapter.factor(factor)
        replicas = adapter.sharding.replica_groups(factor, adapter.layout.is_shared(factor))
        split_dim = parameter.dim() - (1 if factor == "a" else 2)
        vars(parameter).update(
            # Experts are averaged over the expert data-parallel group, which differs whenever EP or ETP does.
            allreduce=not adapter.layout.layer.experts,
            # The gradient norm counts one replica. `shared` alone decides which, since Megatron's own test for
            # duplicates knows nothing of expert parallelism.
            shared=any(group.rank() > 0 for group in replicas),
            tensor_model_parallel=True,
            partition_dim=split_dim,
            partition_stride=1,
        )
