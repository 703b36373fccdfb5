"""Makes a config's values small for a rehearsal, and keeps its features: one layer of each kind, at the least."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lora_bridge.families.family import Family

_Values = Mapping[str, Any]

# The number of a head's features that RoPE rotates, and how multimodal RoPE shares their pairs among its three axes.
_ROTARY_SIZE = 8
_MROPE_SECTION = [2, 1, 1]
# Settings that list the numbers of the layers that have some feature.
_LAYER_NUMBER_KEYS = ("moe_layers", "mlp_only_layers")
_TOWER_WIDTH = 32
_TOWER_SIZES = {
    **dict.fromkeys(("depth", "num_hidden_layers"), 1),
    **dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("head_dim", "global_head_dim"), _TOWER_WIDTH // 2),
    **dict.fromkeys(("hidden_size", "intermediate_size", "embed_dim", "output_proj_dims"), _TOWER_WIDTH),
    **dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), _TOWER_WIDTH),
    **dict.fromkeys(("num_position_embeddings", "position_embedding_size", "pos_emb_height", "pos_emb_width"), 4),
    "deepstack_visual_indexes": [0],
}


@dataclass(frozen=True, kw_only=True)
class MiniatureSize:
    """The number of layers that a miniature must have a multiple of, and the parallel sizes that must divide it."""

    layers: int
    tp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1


def shrink_language_model(
    family: Family, values: _Values, size: MiniatureSize, *, depth: int, own_keys: Mapping[str, str]
) -> dict[str, Any]:
    """Returns the `values` of a language model of `depth` layers at small sizes.

    `own_keys` gives the config's own name for a usual key, if it has one, as in GPT-2's `n_embd`.
    """
    layers = _chosen_layers(values, depth, size.layers)
    small = _widths(values, size) | _expert_counts(family, values, size.ep) | {"num_hidden_layers": len(layers)}
    shrunk = _replaced(values, {own_keys.get(key, key): value for key, value in small.items()} | small)
    shrunk |= _layer_settings(values, depth, layers)
    if rope := values.get("rope_parameters"):
        shrunk["rope_parameters"] = _small_rope(rope, shrunk.get("head_dim") or _ROTARY_SIZE)
    if overrides := shrunk.get("per_layer_config"):  # Their heads stay wider than those of the other layers.
        wider = small | {"head_dim": 2 * small["head_dim"]}
        shrunk["per_layer_config"] = {index: _replaced(each, wider) for index, each in overrides.items()}
    return shrunk | dict(family.miniature_overrides(shrunk))


def shrink_towers(values: _Values, hidden_size: int) -> dict[str, Any]:
    """Returns a multimodal config's `values` with tiny towers, for a language model of `hidden_size`."""
    sizes = _TOWER_SIZES | {"out_hidden_size": hidden_size}
    towers = {
        key: _replaced(tower, sizes)
        for key, tower in values.items()
        if key.endswith("_config") and isinstance(tower, Mapping) and "model_type" in tower
    }
    return _replaced(values, {"projection_hidden_size": _TOWER_WIDTH}) | towers


def _replaced(values: _Values, small: _Values) -> dict[str, Any]:
    """Returns `values` with those of `small` that it has. A zero or None turns a feature off, and so it stays."""
    return dict(values) | {key: value for key, value in small.items() if values.get(key)}


def _widths(values: _Values, size: MiniatureSize) -> dict[str, int]:
    groups = max(2, size.tp * size.cp)
    heads = 2 * groups
    rotary_share = (values.get("rope_parameters") or {}).get("partial_rotary_factor") or 1
    vocabulary = 384 if 384 % size.tp == 0 else 384 * size.tp
    return {
        "hidden_size": 16 * groups,
        "num_attention_heads": heads,
        "num_key_value_heads": heads if values.get("kv_lora_rank") else groups,
        "head_dim": _ROTARY_SIZE * round(1 / rotary_share),
        "intermediate_size": 24 * size.tp * size.etp,
        "intermediate_size_mlp": 40 * size.tp,
        "moe_intermediate_size": 24 * size.etp,
        "moe_latent_size": 16,
        **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 16 * size.tp),
        **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), vocabulary),
        "hidden_size_per_layer_input": 8,
        # The lengths at which attention changes, so that a rehearsal's samples pass them.
        **dict.fromkeys(("sliding_window", "attention_chunk_size", "floor_scale", "index_topk"), 8),
        # Latent attention.
        "q_lora_rank": 12 * groups,
        "kv_lora_rank": 8 * groups,
        "qk_rope_head_dim": _ROTARY_SIZE,
        **dict.fromkeys(("qk_nope_head_dim", "v_head_dim"), 8),
        **dict.fromkeys(("qk_head_dim", "index_head_dim"), _ROTARY_SIZE + 8),
        # Gated DeltaNet and Mamba.
        **dict.fromkeys(("linear_num_key_heads", "n_groups"), groups),
        **dict.fromkeys(("linear_num_value_heads", "mamba_num_heads"), heads),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "ssm_state_size"), 8),
        **dict.fromkeys(("mamba_head_dim", "chunk_size"), 16),
    }


def _expert_counts(family: Family, values: _Values, ep: int) -> dict[str, int]:
    """Returns a number of experts that `ep` divides, and that leaves the router a choice: twice what it takes.

    A router that first chooses among groups of experts keeps its groups, and has that choice within those it chose.
    """
    groups = values.get("n_group") or 1
    in_group = math.ceil(2 * (family.top_k(values) or 2) / (values.get("topk_group") or 1))
    step = math.lcm(ep, groups)
    count = step * math.ceil(groups * in_group / step)
    return dict.fromkeys(family.expert_count_keys, min(count, family.num_experts(values)))


def _small_rope(rope: _Values, head_size: int) -> dict[str, Any]:
    pairs = int(head_size * (rope.get("partial_rotary_factor") or 1)) // 2
    factors = {key: rope[key][:pairs] for key in ("short_factor", "long_factor") if rope.get(key)}
    return _replaced(rope, factors | {"mrope_section": _MROPE_SECTION})


def _per_layer_lists(values: _Values, depth: int) -> dict[str, list[Any]]:
    """Returns each setting that can differ between layers, as a list with an entry for each layer."""
    lists = {
        key: value
        for key, value in values.items()
        if isinstance(value, list) and len(value) == depth and re.search("^(?!mtp).*(layer|_types$)", key)
    }
    for key in _LAYER_NUMBER_KEYS:
        if numbers := values.get(key):
            lists[key] = [index in numbers for index in range(depth)]
    if shared := values.get("num_kv_shared_layers"):
        lists["num_kv_shared_layers"] = [index >= depth - shared for index in range(depth)]
    return lists


def _chosen_layers(values: _Values, depth: int, multiple: int) -> list[int]:
    """Returns the real layer that each of the miniature's is like. The first layers of each kind take turns."""
    if multiple == depth:
        return list(range(depth))
    lists = _per_layer_lists(values, depth).values()
    first_of_kind: dict[str, int] = {}
    for index in range(depth):
        first_of_kind.setdefault(repr([entries[index] for entries in lists]), index)
    firsts = list(first_of_kind.values())
    return [firsts[index % len(firsts)] for index in range(multiple * math.ceil(len(firsts) / multiple))]


def _layer_settings(values: _Values, depth: int, layers: list[int]) -> dict[str, Any]:
    """Returns the settings that say which layer is of which kind, for a model that has only `layers`."""
    if layers == list(range(depth)):
        return {}
    lists = {key: [entries[index] for index in layers] for key, entries in _per_layer_lists(values, depth).items()}
    settings: dict[str, Any] = dict(lists)
    for key in lists.keys() & _LAYER_NUMBER_KEYS:
        settings[key] = [index for index, is_listed in enumerate(lists[key]) if is_listed]
    if "num_kv_shared_layers" in lists:
        settings["num_kv_shared_layers"] = sum(lists["num_kv_shared_layers"])
    overrides = {int(index): each for index, each in (values.get("per_layer_config") or {}).items()}
    settings["per_layer_config"] = {new: overrides[old] for new, old in enumerate(layers) if old in overrides}
    settings |= {"first_k_dense_replace": 1, "full_attention_interval": len(set(layers))}
    return {key: value for key, value in settings.items() if values.get(key)}
