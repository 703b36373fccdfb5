"""The adaptable layers of a Megatron model, found by walking its modules whatever its class."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from lora_bridge.adapters.adapter import Adapter, find_adapters
from lora_bridge.adapters.layout import FACTORS, LayerLayout
from lora_bridge.adapters.sharding import Sharding
from lora_bridge.distributed import gather_objects
from lora_bridge.families import Family, family_of_megatron
from lora_bridge.families.names import MEGATRON_LINEARS, huggingface_block
from lora_bridge.models.megatron import checkpointing, layers, naming, vocabulary, wrapping
from lora_bridge.models.megatron.naming import Split, WeightShard
from lora_bridge.models.sites import ModelSites, Site
from lora_bridge.spec import Projection, Role

# Settings under which a layer's forward is bypassed, or its rows are not where the adapter would put them.
_UNSUPPORTED_SETTINGS = (
    "cache_mla_latents",
    "cuda_graph_impl",  # a replayed graph would not notice that the adapters are disabled
    "mla_down_proj_fusion",
    "moe_latent_size",
    "moe_megakernel_backend",
    "moe_mlp_glu_interleave_size",
    "use_fused_mla_q_uproj",
    "use_grouped_gemm_for_shared_expert",
    "use_transformer_engine_op_fuser",
)


@dataclass(frozen=True)
class _ModuleNode:
    """A module, its dotted path from some root, and its ancestors, nearest first."""

    module: Any
    path: str
    owners: tuple[nn.Module, ...]

    def walk(self) -> Iterator["_ModuleNode"]:
        """Yields this module and all of its descendants."""
        yield self
        for name, child in self.module.named_children():
            path = f"{self.path}.{name}" if self.path else name
            yield from _ModuleNode(child, path, (self.module, *self.owners)).walk()


def find_sites(chunks: list[nn.Module]) -> ModelSites:
    """Lists this rank's adaptable layers, and the projections of every pipeline stage. Every rank must call it."""
    everything = [found for chunk in chunks for found in _ModuleNode(chunk, "", ()).walk()]
    blocks = [found for found in everything if _is_transformer_layer(found.module)]
    if blocks:
        sites = [site for block in blocks if _is_in_language_model(block) for site in _block_sites(block)]
    elif any(hasattr(chunk, "pre_process") for chunk in chunks):  # a pipeline stage with no layers
        sites = []
    else:
        sites = [_bare_site(found) for found in everything if layers.linear_weight(found.module) is not None]
    for found in everything:
        if vocabulary.is_language_model(found.module) and _is_in_language_model(found):
            sites += vocabulary.vocabulary_sites(found.module, found.owners)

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


def _layer_number(projection: Projection) -> float:
    if projection.spans_vocabulary:
        return -math.inf if projection.role == "embeddings" else math.inf
    found = re.match(r"model\.layers\.(\d+)\.", projection.name)
    return int(found[1]) if found else 0


def _is_transformer_layer(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("layer_number", "self_attention", "mlp"))


def _is_in_language_model(found: _ModuleNode) -> bool:
    """Says whether a module is the language model's. Vision towers and multi-token-prediction heads get no adapter."""
    return not re.search(r"mtp|vision|visual|audio", found.path)


def _block_sites(block: _ModuleNode) -> Iterator[Site]:
    """Yields the sites of one transformer layer, under their Hugging Face names."""
    layer = block.module
    index = layer.layer_number - 1
    # A hybrid model spells one Hugging Face layer as two: attention alone, then the MLP alone.
    if not all(any(True for _ in part.parameters()) for part in (layer.self_attention, layer.mlp)):
        index //= 2
    unsupported = next((name for name in _UNSUPPORTED_SETTINGS if _is_on(layer.config, name)), None)
    family = family_of_megatron(layer.config)
    for found in replace(block, path="").walk():
        site = _site_in_block(found, f"model.layers.{index}", layer.config, family)
        if site is None:
            continue
        projections = tuple(replace(each, model_type=family.model_type) for each in site.layout.projections)
        site = replace(site, layout=replace(site.layout, projections=projections))
        if unsupported:
            site = replace(site, unsupported_reason=f"the setting {unsupported} is not supported.")
        yield site


def _is_on(config: Any, setting: str) -> bool:
    return getattr(config, setting, None) not in (None, False, "none")


def _site_in_block(found: _ModuleNode, prefix: str, config: Any, family: Family) -> Site | None:
    """Returns the site of one module in a transformer layer, or None if it is neither a router nor a linear layer."""
    if found.path == "mlp.router":
        return _router_site(found, f"{prefix}.mlp.{family.megatron_router_name}", config)
    if getattr(found.module, "use_shared_expert_gate", False):
        return _shared_expert_gate_site(found, f"{prefix}.mlp.shared_expert_gate", config)
    # Sequential experts have one site for all of them, which is found at the first.
    if layers.linear_weight(found.module) is None or re.search(r"local_experts\.[1-9]", found.path):
        return None
    parent, _, leaf = found.path.rpartition(".")
    layout_of = _layout_function(found, prefix, config, family)
    if layout_of is None:
        site = _bare_site(replace(found, path=f"{prefix}.{found.path}"))
        reason = "its Hugging Face name is not known, so nothing could load it. Exclude it."
        return replace(site, unsupported_reason=reason)

    is_expert = parent.startswith("mlp.experts")
    is_deferred = is_expert or (parent == "mlp.shared_experts" and config.moe_shared_expert_overlap)
    is_duplicated = not is_deferred and _is_duplicated(found.module, leaf, found.owners[0].config)
    split: Split = "none" if is_duplicated else MEGATRON_LINEARS[leaf].split
    if "local_experts" in parent:
        experts: Any = found.owners[2]
        attach = partial(wrapping.attach_to_sequential_experts, experts, leaf)
        return _linear_site(found, split, is_deferred, len(experts.local_experts), layout_of, attach)
    num_local_experts = found.module.num_gemms if is_expert else 0
    attach = partial(wrapping.attach_to_linear, found.module)
    site = _linear_site(found, split, is_deferred, num_local_experts, layout_of, attach)
    if leaf == "linear_kv_up_proj" and layers.is_absorbed_attention(found.owners[0]):
        reason = "absorbed MLA multiplies by this weight directly, and would skip the adapter. Exclude kv_b_proj."
        return replace(site, unsupported_reason=reason)
    return site


def _layout_function(
    found: _ModuleNode, prefix: str, config: Any, family: Family
) -> Callable[[WeightShard], LayerLayout] | None:
    """Returns what describes a shard of a linear layer in Hugging Face's terms, or None if its name is not known."""
    parent, _, leaf = found.path.rpartition(".")
    has_gate = getattr(found.owners[0], "use_shared_expert_gate", False)
    block = huggingface_block(parent, has_shared_expert_gate=has_gate)
    if block is None or leaf not in MEGATRON_LINEARS:
        return None
    if parent != "self_attention":
        return partial(naming.mlp_layout, f"{prefix}.{block}", leaf, config=config, family=family)
    if not hasattr(found.owners[0], "in_proj"):
        return partial(naming.attention_layout, f"{prefix}.{block}", leaf, config=config)
    inputs = family.delta_net_inputs
    # Other kinds of linear attention have layers of the same names, with other rows.
    if inputs is None or not layers.is_delta_net(found.owners[0]):
        return None
    return partial(naming.delta_net_layout, f"{prefix}.linear_attn", leaf, config=config, inputs=inputs)


def _is_duplicated(layer: Any, leaf: str, config: Any) -> bool:
    """Says whether every tensor-parallel rank holds the layer's whole weight.

    A layer that declares no split may still be split, with its caller doing the communication, so its size decides.
    """
    if layers.declared_split(layer) != "none":
        return False
    in_features, out_features = layers.local_features(layer)
    return (out_features if MEGATRON_LINEARS[leaf].split == "out" else in_features) == naming.whole_width(leaf, config)


def _bare_site(found: _ModuleNode) -> Site:
    """Returns the site of a linear layer that has no Hugging Face name, under its own module path."""
    layer = found.module
    num_local_experts = layer.num_gemms if layers.is_grouped(layer) else 0
    role: Role = "experts" if num_local_experts else "attention" if re.search("att(n|ention)", found.path) else "mlp"
    layout_of = partial(naming.plain_layout, f"{found.path}.weight" if num_local_experts else found.path, role)
    split = layers.declared_split(layer)
    leaf = found.path.rpartition(".")[2]
    if num_local_experts and split == "none" and leaf in MEGATRON_LINEARS:
        split = MEGATRON_LINEARS[leaf].split
    attach = partial(wrapping.attach_to_linear, layer)
    return _linear_site(found, split, bool(num_local_experts), num_local_experts, layout_of, attach)


def _linear_site(
    found: _ModuleNode,
    split: Split,
    is_deferred: bool,
    num_local_experts: int,
    layout_of: Callable[[WeightShard], LayerLayout],
    attach: Callable[[Adapter], None],
) -> Site:
    """Builds a linear layer's site, with the sharding that its process groups imply.

    `is_deferred` means that the layer's caller, and not the layer, does the tensor-parallel communication.
    """
    layer = found.module
    is_expert = bool(num_local_experts)
    group = layers.tensor_parallel_group(layer, found.owners, is_expert=is_expert)
    expert_group = layers.expert_parallel_group(layer, found.owners) if is_expert else None
    is_sequence = getattr(layer, "sequence_parallel", False)
    # TE clears a duplicated layer's own flag, though that layer gets a slice of the tokens like any other.
    if split == "none" or not hasattr(layer, "sequence_parallel"):
        is_sequence = is_sequence or getattr(getattr(layer, "config", None), "sequence_parallel", False)
    sharding = Sharding(
        split, "deferred" if is_deferred else "sequence" if is_sequence else "replicated", group, expert_group
    )

    index, count = (0, 1) if group is None else (group.rank(), group.size())
    ep_rank, ep_size = (0, 1) if expert_group is None else (expert_group.rank(), expert_group.size())
    experts = range(ep_rank * num_local_experts, (ep_rank + 1) * num_local_experts)
    shard = WeightShard(*layers.local_features(layer), split, index, count, experts, ep_size * num_local_experts)

    unsupported_reason = None
    if count > 1 and (getattr(layer, "gather_output", False) or not getattr(layer, "input_is_parallel", True)):
        unsupported_reason = "it gathers its output or scatters its input, which is not supported. Exclude it."
    if getattr(layer, "num_virtual_experts", 0):
        unsupported_reason = "virtual experts are not supported."
    weight = layers.linear_weight(layer)
    assert weight is not None
    return Site(layout_of(shard), weight.device, weight.dtype, attach, sharding, unsupported_reason)


def _router_site(found: _ModuleNode, name: str, config: Any) -> Site:
    weight = found.module.weight
    projection = Projection(name, "router", weight.shape[1], weight.shape[0], is_module=False)
    return _replicated_site(found, projection, weight, partial(wrapping.attach_to_router, found.module), config)


def _shared_expert_gate_site(found: _ModuleNode, name: str, config: Any) -> Site:
    weight = found.module.gate_weight
    projection = Projection(name, "router", weight.shape[1], weight.shape[0])
    attach = partial(wrapping.attach_to_shared_expert_gate, found.module)
    return _replicated_site(found, projection, weight, attach, config)


def _replicated_site(
    found: _ModuleNode, projection: Projection, weight: Tensor, attach: Callable[[Adapter], None], config: Any
) -> Site:
    """Returns the site of a bare weight, of which every tensor-parallel rank holds the whole."""
    group = layers.tensor_parallel_group(found.module, found.owners, is_expert=False)
    sharding = Sharding("none", "sequence" if config.sequence_parallel else "replicated", group)
    return Site(LayerLayout.whole(projection), weight.device, weight.dtype, attach, sharding)


def _finish(chunks: Sequence[nn.Module], embeddings: Sequence[nn.Module]) -> None:
    """Readies a model whose adapters are in place for Megatron's backward pass, DDP, optimizer and checkpoints."""
    for embedding in embeddings:
        wrapping.keep_backward_alive(embedding)
    for adapter in find_adapters(chunks):
        _tag_for_megatron(adapter)
    for chunk in chunks:
        _freeze_expert_bias(chunk)
    checkpointing.describe_factors_in_checkpoints(chunks)


def _freeze_expert_bias(chunk: nn.Module) -> None:
    """Stops Megatron from updating the routers' load-balancing bias, a buffer that belongs to the frozen base."""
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
