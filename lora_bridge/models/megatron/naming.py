"""Which Hugging Face projections a Megatron layer computes, and in which rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from lora_bridge.adapters.layout import LayerLayout
from lora_bridge.families import Family
from lora_bridge.families.family import DeltaNetInputs
from lora_bridge.families.names import MEGATRON_LINEARS
from lora_bridge.spec import Projection, Role

Split = Literal["none", "out", "in"]


@dataclass(frozen=True)
class WeightShard:
    """This rank's part of a weight: its local sizes, and its `index` among `count` parts of the `split` dimension."""

    in_features: int
    out_features: int
    split: Split
    index: int
    count: int
    experts: range = range(0)
    num_experts: int = 0

    @property
    def whole_in(self) -> int:
        return self.in_features * (self.count if self.split == "in" else 1)

    @property
    def whole_out(self) -> int:
        return self.out_features * (self.count if self.split == "out" else 1)

    def local_range(self, dimension: Split, size: int) -> range:
        """Returns the indices, in the whole weight, of this rank's `size` consecutive features of a dimension."""
        start = self.index * size if self.split == dimension else 0
        return range(start, start + size)

    def projection(self, name: str, role: Role, out_features: int, top_k: int = 0) -> Projection:
        """Returns an unsharded projection that has this weight's inputs and experts."""
        return Projection(name, role, self.whole_in, out_features, self.num_experts, top_k, is_module=not self.experts)

    def layout(self, projections: list[Projection], rows: list[range]) -> LayerLayout:
        """Returns the layout of this shard, given which `rows` of the stacked `projections` it holds."""
        return LayerLayout(tuple(projections), tuple(rows), self.local_range("in", self.in_features), self.experts)


def whole_width(leaf: str, config: Any) -> int:
    """Returns the unsharded size of the dimension that tensor parallelism splits in a dense layer."""
    heads = config.num_attention_heads
    match leaf:
        case "linear_qkv":
            return config.num_query_groups * sum(_query_group_widths(config).values())
        case "linear_proj":
            return heads * (config.v_head_dim if config.multi_latent_attention else config.kv_channels)
        case "linear_q_proj" | "linear_q_up_proj":
            return heads * (config.qk_head_dim + config.qk_pos_emb_head_dim)
        case "linear_q_down_proj":
            return config.q_lora_rank
        case "linear_kv_down_proj":
            return config.kv_lora_rank + config.qk_pos_emb_head_dim
        case "linear_kv_up_proj":
            return heads * (config.qk_head_dim + config.v_head_dim)
        case "in_proj":
            return config.linear_num_key_heads * sum(delta_net_widths(config).values())
        case "out_proj":
            return config.linear_num_key_heads * delta_net_widths(config)["v"]
    return config.ffn_hidden_size * (2 if leaf == "linear_fc1" and config.gated_linear_unit else 1)


def plain_layout(name: str, role: Role, shard: WeightShard, top_k: int = 0) -> LayerLayout:
    """Describes a layer that computes one projection, with its rows in the same order."""
    projection = shard.projection(name, role, shard.whole_out, top_k)
    return shard.layout([projection], [shard.local_range("out", shard.out_features)])


def attention_layout(prefix: str, leaf: str, shard: WeightShard, config: Any) -> LayerLayout:
    """Describes `linear_qkv` as rows of `q_proj`, `k_proj` and `v_proj`, and any other layer as its one projection."""
    if leaf != "linear_qkv":
        (name,) = MEGATRON_LINEARS[leaf].projections
        return plain_layout(f"{prefix}.{name}", "attention", shard)
    projections = [
        shard.projection(f"{prefix}.{name}", "attention", config.num_query_groups * width)
        for name, width in _query_group_widths(config).items()
    ]
    # With fewer groups than ranks, a rank's rows start and end inside a group.
    return shard.layout(projections, _cut(_qkv_rows(config), shard.local_range("out", shard.out_features)))


def _query_group_widths(config: Any) -> dict[str, int]:
    """Returns the rows that one query group has in each projection. With gated attention, `q_proj` holds the gates."""
    head_size = config.kv_channels
    queries = config.num_attention_heads // config.num_query_groups * head_size
    return {"q_proj": queries * (2 if _has_output_gate(config) else 1), "k_proj": head_size, "v_proj": head_size}


def _has_output_gate(config: Any) -> bool:
    return getattr(config, "attention_output_gate", False)  # MindSpeed's megatron-core is older than this setting


def _qkv_rows(config: Any) -> Iterator[range]:
    """Yields the rows of q, k and v, stacked one below the other, in the order of the whole `linear_qkv`.

    Each query group holds its query heads, then their gates if there are any, then one key head and one value head.
    """
    num_groups = config.num_query_groups
    q_width, head_size, _ = _query_group_widths(config).values()
    for group in range(num_groups):
        queries = _span(group * q_width, q_width)
        if _has_output_gate(config):  # In `q_proj`, each head's gate follows that head.
            yield from (_span(start, head_size) for start in queries[:: 2 * head_size])
            yield from (_span(start, head_size) for start in queries[head_size :: 2 * head_size])
        else:
            yield queries
        yield _span(num_groups * q_width + group * head_size, head_size)
        yield _span(num_groups * (q_width + head_size) + group * head_size, head_size)


def delta_net_widths(config: Any) -> dict[str, int]:
    """Returns the rows that each of Gated DeltaNet's inputs has for one key head, in Megatron's order."""
    value_heads = config.linear_num_value_heads // config.linear_num_key_heads
    keys = config.linear_key_head_dim
    values = value_heads * config.linear_value_head_dim
    return {"q": keys, "k": keys, "v": values, "z": values, "b": value_heads, "a": value_heads}


def delta_net_layout(prefix: str, leaf: str, shard: WeightShard, config: Any, inputs: DeltaNetInputs) -> LayerLayout:
    """Describes a layer of Gated DeltaNet. In `in_proj`, a rank holds its own heads' q, then their k, and so on."""
    if leaf != "in_proj":
        return attention_layout(prefix, leaf, shard, config)
    widths = delta_net_widths(config)
    num_heads = config.linear_num_key_heads
    heads = shard.local_range("out", shard.out_features // sum(widths.values()))
    projections: list[Projection] = []
    rows = {}
    for name, letters in inputs.projections.items():
        head_width = sum(widths[letter] for letter in letters)
        start = sum(projection.out_features for projection in projections)
        for letter in letters:
            width = widths[letter]
            stride = head_width if inputs.by_key_head else width
            rows[letter] = [_span(start + head * stride, width) for head in heads]
            start += width if inputs.by_key_head else num_heads * width
        projections.append(shard.projection(f"{prefix}.{name}", "attention", num_heads * head_width))
    return shard.layout(projections, [span for letter in widths for span in rows[letter]])


def _span(start: int, size: int) -> range:
    return range(start, start + size)


def _cut(spans: Iterable[range], part: range) -> list[range]:
    """Returns what is at the positions `part` when the `spans` are laid end to end."""
    pieces = []
    position = 0
    for span in spans:
        pieces.append(span[max(part.start - position, 0) : max(part.stop - position, 0)])
        position += len(span)
    return [piece for piece in pieces if piece]


def mlp_layout(prefix: str, leaf: str, shard: WeightShard, config: Any, family: Family) -> LayerLayout:
    """Describes `linear_fc2` as `down_proj`, or `linear_fc1` as rows of gate and up, in a dense MLP or in experts."""
    role: Role = "experts" if shard.experts else "mlp"
    top_k = config.moe_router_topk if shard.experts else 0
    if leaf == "linear_fc2" or not config.gated_linear_unit:
        return plain_layout(f"{prefix}.{'down_proj' if leaf == 'linear_fc2' else 'up_proj'}", role, shard, top_k)
    # Each rank holds its range of the gate's rows, then the same range of up's.
    width = shard.whole_out // 2
    local = shard.local_range("out", shard.out_features // 2)
    rows = [local, range(width + local.start, width + local.stop)]
    if not shard.experts:
        projections = [shard.projection(f"{prefix}.{name}", role, width) for name in ("gate_proj", "up_proj")]
        return shard.layout(projections, rows)
    if family.interleaves_gate_up:
        rows = [range(2 * local.start + half, 2 * local.stop, 2) for half in (0, 1)]
    return shard.layout([shard.projection(f"{prefix}.gate_up_proj", role, 2 * width, top_k)], rows)
