"""Which Hugging Face projections a Megatron layer computes, and in which rows."""

from dataclasses import dataclass
from typing import Any, Literal

from lora_bridge.adapters.layout import LayerLayout
from lora_bridge.spec import Projection, Role

Split = Literal["none", "out", "in"]
SPLITS: dict[str, Split] = {"linear_qkv": "out", "linear_proj": "in", "linear_fc1": "out", "linear_fc2": "in"}


@dataclass(frozen=True)
class Shard:
    """This rank's part of a weight: its sizes, and its place among `count` parts of the `split` dimension."""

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

    def run(self, dimension: Split, size: int) -> range:
        """This rank's `size` consecutive features of a dimension."""
        start = self.index * size if self.split == dimension else 0
        return range(start, start + size)

    def projection(self, name: str, role: Role, out_features: int, top_k: int = 0) -> Projection:
        return Projection(name, role, self.whole_in, out_features, self.num_experts, top_k, is_module=not self.experts)

    def layout(self, projections: list[Projection], rows: list[range]) -> LayerLayout:
        return LayerLayout(tuple(projections), tuple(rows), self.run("in", self.in_features), self.experts)


def is_gpt_oss(config: Any) -> bool:
    """It interleaves gate and up, and has its own name for the router. MiniMax-M3 has its GLU, but not its sinks."""
    return getattr(config, "glu_linear_offset", 0) == 1 and getattr(config, "softmax_type", None) == "learnable"


def whole_width(leaf: str, config: Any) -> int:
    """The unsharded size of the dimension that tensor parallelism splits in a dense layer."""
    return {
        "linear_qkv": (config.num_attention_heads + 2 * config.num_query_groups) * config.kv_channels,
        "linear_proj": config.num_attention_heads * config.kv_channels,
        "linear_fc1": config.ffn_hidden_size * (2 if config.gated_linear_unit else 1),
        "linear_fc2": config.ffn_hidden_size,
    }[leaf]


def plain_layout(name: str, role: Role, shard: Shard, top_k: int = 0) -> LayerLayout:
    return shard.layout([shard.projection(name, role, shard.whole_out, top_k)], [shard.run("out", shard.out_features)])


def attention_layout(prefix: str, leaf: str, shard: Shard, config: Any) -> LayerLayout:
    if leaf == "linear_proj":
        return plain_layout(f"{prefix}.o_proj", "attention", shard)
    # Each query group holds its query heads, then one key head, then one value head.
    groups, head = config.num_query_groups, config.kv_channels
    widths = {"q_proj": config.num_attention_heads // groups * head, "k_proj": head, "v_proj": head}
    projections = [shard.projection(f"{prefix}.{name}", "attention", groups * width) for name, width in widths.items()]
    local, position, rows = shard.run("out", shard.out_features), 0, []
    for group in range(groups):
        stacked = 0
        for width in widths.values():
            # With fewer groups than ranks, a rank's rows start and end inside a group.
            first, last = max(local.start - position, 0), min(local.stop - position, width)
            if first < last:
                rows.append(range(stacked + group * width + first, stacked + group * width + last))
            position, stacked = position + width, stacked + groups * width
    return shard.layout(projections, rows)


def mlp_layout(prefix: str, leaf: str, shard: Shard, config: Any) -> LayerLayout:
    role: Role = "experts" if shard.experts else "mlp"
    top_k = config.moe_router_topk if shard.experts else 0
    if leaf == "linear_fc2" or not config.gated_linear_unit:
        return plain_layout(f"{prefix}.{'down_proj' if leaf == 'linear_fc2' else 'up_proj'}", role, shard, top_k)
    # Each rank holds its run of the gate, then the same run of up.
    width, run = shard.whole_out // 2, shard.run("out", shard.out_features // 2)
    rows = [run, range(width + run.start, width + run.stop)]
    if not shard.experts:
        return shard.layout(
            [shard.projection(f"{prefix}.{name}", role, width) for name in ("gate_proj", "up_proj")], rows
        )
    if is_gpt_oss(config):
        rows = [range(2 * run.start + half, 2 * run.stop, 2) for half in (0, 1)]
    return shard.layout([shard.projection(f"{prefix}.gate_up_proj", role, 2 * width, top_k)], rows)
