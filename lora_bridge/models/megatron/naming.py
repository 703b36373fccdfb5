"""Which Hugging Face projections a Megatron layer computes, and in which rows."""

from dataclasses import dataclass
from typing import Any, Literal

from lora_bridge.adapters.layout import LayerLayout
from lora_bridge.families import Family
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
    return {
        "linear_qkv": (config.num_attention_heads + 2 * config.num_query_groups) * config.kv_channels,
        "linear_proj": config.num_attention_heads * config.kv_channels,
        "linear_fc1": config.ffn_hidden_size * (2 if config.gated_linear_unit else 1),
        "linear_fc2": config.ffn_hidden_size,
    }[leaf]


def plain_layout(name: str, role: Role, shard: WeightShard, top_k: int = 0) -> LayerLayout:
    """Describes a layer that computes one projection, with its rows in the same order."""
    projection = shard.projection(name, role, shard.whole_out, top_k)
    return shard.layout([projection], [shard.local_range("out", shard.out_features)])


def attention_layout(prefix: str, leaf: str, shard: WeightShard, config: Any) -> LayerLayout:
    """Describes `linear_proj` as `o_proj`, or `linear_qkv` as rows of `q_proj`, `k_proj` and `v_proj`."""
    if leaf == "linear_proj":
        return plain_layout(f"{prefix}.o_proj", "attention", shard)
    # Each query group holds its query heads, then one key head, then one value head.
    num_groups = config.num_query_groups
    head_size = config.kv_channels
    widths = {"q_proj": config.num_attention_heads // num_groups * head_size, "k_proj": head_size, "v_proj": head_size}
    projections = [
        shard.projection(f"{prefix}.{name}", "attention", num_groups * width) for name, width in widths.items()
    ]
    local = shard.local_range("out", shard.out_features)
    rows = []
    megatron_row = 0
    for group in range(num_groups):
        projection_start = 0  # in q, k and v stacked one below the other
        for width in widths.values():
            # With fewer groups than ranks, a rank's rows start and end inside a group.
            first = max(local.start - megatron_row, 0)
            last = min(local.stop - megatron_row, width)
            if first < last:
                group_start = projection_start + group * width
                rows.append(range(group_start + first, group_start + last))
            megatron_row += width
            projection_start += num_groups * width
    return shard.layout(projections, rows)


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
