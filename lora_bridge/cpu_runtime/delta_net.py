"""Implements in plain torch the three kernels of flash-linear-attention (FLA) that Megatron's Gated DeltaNet calls.

As in FLA, `cu_seqlens` cuts a batch of one row into sequences, and no state passes from one to the next.

B: batch, T: tokens, H: heads, C: channels, W: the convolution's width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lora_bridge.cpu_runtime.missing import refuse


def l2norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    """Scales the last dimension to unit length."""
    return (x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + eps)).to(x.dtype)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, None]:
    """Convolves each channel of `x`, [B, T, C], over its last W tokens. `weight` is [C, W]."""
    if initial_state is not None or output_final_state:
        refuse("FLA's convolution with a state")
    channels, width = weight.shape
    padded_BCT = F.pad(_one_sequence_a_row(x, cu_seqlens).mT.float(), (width - 1, 0))
    y_BCT = F.conv1d(padded_BCT, weight.float()[:, None], None if bias is None else bias.float(), groups=channels)
    if activation is not None:  # FLA takes "silu" or its other name, "swish"
        y_BCT = F.silu(y_BCT)
    return _packed_again(y_BCT.mT, cu_seqlens).to(x.dtype), None


def chunk_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, cu_seqlens: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Runs the gated delta rule on [B, T, H, C] inputs, by megatron-core's torch version, which cannot pack."""
    from megatron.core.ssm.gated_delta_net import torch_chunk_gated_delta_rule

    if options.get("output_final_state") and cu_seqlens is not None:
        refuse("the final states of packed sequences in FLA's delta rule")
    rows = (_one_sequence_a_row(x, cu_seqlens) for x in (q, k, v, g, beta))
    output_BTHC, state = torch_chunk_gated_delta_rule(*rows, **options)
    return _packed_again(output_BTHC, cu_seqlens), state


def _one_sequence_a_row(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Unpacks [1, T, ...] into rows that are padded at the end, where a causal layer never looks."""
    if cu_seqlens is None:
        return x
    if len(x) != 1:
        raise ValueError(f"FLA takes cu_seqlens only with a batch of one row, not {len(x)}.")
    return pad_sequence(list(x[0].split(cu_seqlens.diff().tolist())), batch_first=True)


def _packed_again(rows: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    if cu_seqlens is None:
        return rows
    return torch.cat([row[:length] for row, length in zip(rows, cu_seqlens.diff().tolist(), strict=True)])[None]
