"""Other people's names for a model's projections, and the order of gate and up rows.

Shapes: F expert width, R rank.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lora_bridge.spec import Projection

Half = Literal["gate", "up"]

_EXPERT_LEAVES: dict[str, tuple[str, Half | None]] = {
    "gate_proj": ("gate_up_proj", "gate"),
    "w1": ("gate_up_proj", "gate"),
    "up_proj": ("gate_up_proj", "up"),
    "w3": ("gate_up_proj", "up"),
    "w2": ("down_proj", None),
}
_RENAMINGS = (
    (r"\.block_sparse_moe\.input_linear$", ".mlp.experts.gate_up_proj"),
    (r"\.block_sparse_moe\.output_linear$", ".mlp.experts.down_proj"),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.router(\.layer)?$", ".mlp.gate"),
)


@dataclass(frozen=True)
class Place:
    """A projection, or one expert of it, or the gate or up half of either."""

    projection: Projection
    half: Half | None = None
    expert: int | None = None


class Places:
    """Finds what a module's name stands for, in transformers 4 or 5, in a checkpoint or in a server."""

    def __init__(self, projections: Sequence[Projection]) -> None:
        self._by_name = {_plain(projection.name): projection for projection in projections}
        self._by_name |= {projection.name: projection for projection in projections}

    def projection(self, name: str) -> Projection | None:
        return self._by_name.get(name) or self._by_name.get(_plain(name))

    def find(self, name: str) -> Place | None:
        if projection := self.projection(name):
            return Place(projection)
        if not (found := re.fullmatch(r"(.*\.experts)(?:\.(0|[1-9][0-9]{0,8}))?\.(\w+)", name)):
            return None
        block, expert, leaf = found[1], int(found[2]) if found[2] else None, found[3]
        for fused_leaf, half in ((leaf, None), _EXPERT_LEAVES.get(leaf, (leaf, None))):
            projection = self.projection(f"{block}.{fused_leaf}")
            if projection and (expert or 0) < projection.num_experts:
                return Place(projection, half, expert)
        return None


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def interleaves_gate_and_up(model_type: str | None) -> bool:
    return model_type == "gpt_oss"


def holds_experts_transposed(model_type: str | None) -> bool:
    """Whether transformers holds this model's experts as [experts, in, out]."""
    return model_type in ("gpt_oss", "aria", "ergo")


def guess_model_type(projections: Sequence[Projection]) -> str | None:
    """Recognises gpt-oss, the one causal model whose `mlp` is a bare `router` and `experts`, and nothing more."""
    in_mlp = {(p.name.partition(".mlp.")[2], p.is_module) for p in projections if ".mlp." in p.name}
    gpt_oss = {("router", False), ("experts.gate_up_proj", False), ("experts.down_proj", False)}
    return "gpt_oss" if in_mlp == gpt_oss else None


def split_gate_up(b: Tensor, *, interleaved: bool) -> tuple[Tensor, Tensor]:
    """[..., 2F, R] to the gate's and the up projection's [..., F, R]."""
    gate, up = b.unflatten(-2, (-1, 2)).unbind(-2) if interleaved else b.chunk(2, -2)
    return gate, up


def join_gate_up(gate: Tensor, up: Tensor, *, interleaved: bool) -> Tensor:
    return torch.stack((gate, up), -2 if interleaved else -3).flatten(-3, -2)


def _plain(name: str) -> str:
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    return name
