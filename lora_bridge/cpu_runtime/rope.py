"""Implements TE's fused rotary embedding in plain torch. S: positions, B: batch, T: tokens, R: rotated channels."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lora_bridge.cpu_runtime.attention import zigzag_positions


def forward(
    x: Tensor, freqs: Tensor, start_positions: Tensor | None, qkv_format: Any, interleaved: bool, *cp_args: Any
) -> Tensor:
    """Rotates the first R channels of `x` by the angles of each token's position.

    `freqs` is the whole table of angles, `[positions, 1, 1, R]`. `cp_args` are cu_seqlens, cp_size and cp_rank.
    """
    angles = _angles(x, freqs, start_positions, qkv_format, *cp_args)
    rotated = x[..., : angles.shape[-1]].float()
    return _append_unrotated(rotated * angles.cos() + _rotate_half(rotated, interleaved) * angles.sin(), x)


def backward(dy: Tensor, freqs: Tensor, *rest: Any) -> Tensor:
    """Returns the input's gradient by applying the transpose of `forward`, whose arguments it takes."""
    if len(rest) == 5:  # TE 2.8 and 2.9 do not pass start_positions
        rest = (None, *rest)
    start_positions, qkv_format, interleaved, *cp_args = rest
    angles = _angles(dy, freqs, start_positions, qkv_format, *cp_args)
    rotated = dy[..., : angles.shape[-1]].float()
    return _append_unrotated(rotated * angles.cos() - _rotate_half(rotated * angles.sin(), interleaved), dy)


def _angles(
    x: Tensor,
    freqs: Tensor,
    start_positions: Tensor | None,
    qkv_format: Any,
    cu_seqlens: Tensor,
    cp_size: int,
    cp_rank: int,
) -> Tensor:
    """Returns each token's angles, shaped to broadcast over the heads of `x`."""
    if qkv_format.name == "NVTE_THD":
        lengths = [end - start for start, end in pairwise(cu_seqlens.tolist())]
        starts = [0] * len(lengths) if start_positions is None else start_positions.tolist()
        each = [start + zigzag_positions(n, cp_size, cp_rank) for start, n in zip(starts, lengths, strict=True)]
        positions = torch.cat(each)
    else:
        batch_first = qkv_format.name == "NVTE_BSHD"
        positions_SB = zigzag_positions(x.shape[int(batch_first)] * cp_size, cp_size, cp_rank)[:, None]
        if start_positions is not None:
            positions_SB = positions_SB + start_positions.cpu()
        positions = positions_SB.T if batch_first else positions_SB
    return freqs[:, 0][positions]


def _rotate_half(x: Tensor, interleaved: bool) -> Tensor:
    """Maps each pair of channels (a, b) to (-b, a). Pairs are neighbours if interleaved, else half the width apart."""
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., 0::2]], dim=-1).flatten(-2)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def _append_unrotated(rotated: Tensor, x: Tensor) -> Tensor:
    return torch.cat([rotated.to(x.dtype), x[..., rotated.shape[-1] :]], dim=-1).contiguous()
