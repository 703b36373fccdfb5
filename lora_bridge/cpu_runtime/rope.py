"""TE's fused rotary embedding. S: positions, B: batch, T: packed tokens, R: rotated channels."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lora_bridge.cpu_runtime.zigzag import zigzag_positions


def forward(
    x: Tensor, freqs: Tensor, start_positions: Tensor | None, layout: Any, interleaved: bool, *cut: Any
) -> Tensor:
    """`freqs` is the whole table of angles, `[positions, 1, 1, R]`. `cut` is cu_seqlens, cp_size and cp_rank."""
    angles = _angles(x, freqs, start_positions, layout, *cut)
    rotated = x[..., : angles.shape[-1]].float()
    return _with_rest(rotated * angles.cos() + _quarter_turn(rotated, interleaved) * angles.sin(), x)


def backward(dy: Tensor, freqs: Tensor, *rest: Any) -> Tensor:
    """The transpose of `forward`, with the same arguments."""
    if len(rest) == 5:  # TE 2.8 and 2.9 do not pass start_positions
        rest = (None, *rest)
    start_positions, layout, interleaved, *cut = rest
    angles = _angles(dy, freqs, start_positions, layout, *cut)
    rotated = dy[..., : angles.shape[-1]].float()
    return _with_rest(rotated * angles.cos() - _quarter_turn(rotated * angles.sin(), interleaved), dy)


def _angles(
    x: Tensor,
    freqs: Tensor,
    start_positions: Tensor | None,
    layout: Any,
    cu_seqlens: Tensor,
    cp_size: int,
    cp_rank: int,
) -> Tensor:
    """Each token's angles, shaped to broadcast over the heads of `x`."""
    if layout.name == "NVTE_THD":
        lengths = [end - start for start, end in pairwise(cu_seqlens.tolist())]
        starts = [0] * len(lengths) if start_positions is None else start_positions.tolist()
        each = [start + zigzag_positions(n, cp_size, cp_rank) for start, n in zip(starts, lengths, strict=True)]
        positions = torch.cat(each)
    else:
        batch_first = layout.name == "NVTE_BSHD"
        positions_SB = zigzag_positions(x.shape[int(batch_first)] * cp_size, cp_size, cp_rank)[:, None]
        if start_positions is not None:
            positions_SB = positions_SB + start_positions
        positions = positions_SB.T if batch_first else positions_SB
    return freqs[:, 0][positions]


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    """(a, b) -> (-b, a) for each pair of channels: neighbours if interleaved, else half the width apart."""
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., 0::2]], dim=-1).flatten(-2)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def _with_rest(rotated: Tensor, x: Tensor) -> Tensor:
    return torch.cat([rotated.to(x.dtype), x[..., rotated.shape[-1] :]], dim=-1).contiguous()
