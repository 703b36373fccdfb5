"""Replaces the forward pass of TE's `DotProductAttention`, with packing, context parallelism, sinks and windows.

Under context parallelism every rank gathers all keys and values, whichever exchange the layer was set up for.

T: this rank's tokens, Q and K: one sequence's queries and keys, B: batch, H: heads, D: channels, C: context ranks.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lora_bridge.cpu_runtime.missing import refuse

# Any other argument must keep its default: ignoring a bias or a cache would give a wrong result in silence.
_HANDLED = {"self", "query_layer", "key_layer", "value_layer", "qkv_format", "attn_mask_type", "window_size"}
_HANDLED |= {"cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded"}
# These can be ignored. TE reads `attention_mask` only for mask types that are refused below, and the rest tune kernels.
_WITHOUT_EFFECT = {"attention_mask", "max_seqlen_q", "max_seqlen_kv", "pad_between_seqs", "num_splits"}
_WITHOUT_EFFECT |= {"bf16_backward", "checkpoint_core_attention", "fast_zero_fill"}


def forward_like(real_forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns a CPU forward method with the signature of `real_forward`, which differs between TE releases."""
    signature = inspect.signature(real_forward)

    @functools.wraps(real_forward)
    def forward(*args: Any, **kwargs: Any) -> Tensor:
        given = signature.bind(*args, **kwargs).arguments
        for name in given.keys() - _HANDLED - _WITHOUT_EFFECT:
            if torch.is_tensor(given[name]) or given[name] not in (None, signature.parameters[name].default):
                refuse(f"attention with {name}")
        return _forward(given["self"], given)

    return forward


def _forward(layer: Any, given: dict[str, Any]) -> Tensor:
    qkv_format = given.get("qkv_format") or layer.qkv_format
    mask_type = given.get("attn_mask_type") or layer.attn_mask_type
    if mask_type == "arbitrary" or ("padding" in mask_type and qkv_format != "thd"):
        refuse(f"attention with the mask type {mask_type!r} in the {qkv_format} layout")
    for option in ("softcap", "return_max_logit"):
        if getattr(layer, option, None):
            refuse(f"attention with {option}")
    if isinstance(layer.cp_group, list):
        refuse("hierarchical context parallelism")
    window = _window(mask_type, given.get("window_size") or layer.window_size)
    cp_size = 1 if layer.cp_group is None else layer.cp_group.size()
    if cp_size > 1:
        _check_context_parallel(layer, given, qkv_format, window)

    to_time_first = {"sbhd": lambda x: x, "bshd": lambda x: x.transpose(0, 1), "thd": lambda x: x[:, None]}[qkv_format]
    q_TBHD, k_TBHD, v_TBHD = (to_time_first(given[f"{name}_layer"]) for name in ("query", "key", "value"))
    if not q_TBHD.dtype == k_TBHD.dtype == v_TBHD.dtype:
        raise RuntimeError(f"Queries, keys and values differ in dtype: {q_TBHD.dtype}, {k_TBHD.dtype}, {v_TBHD.dtype}")
    if len(q_TBHD) != len(k_TBHD):
        refuse("attention with different numbers of queries and keys")
    lengths = _packed_lengths(given) if qkv_format == "thd" else [(len(q_TBHD) * cp_size,) * 2]

    out_TBD = _attend_to_sequences(layer, q_TBHD, k_TBHD, v_TBHD, lengths, window).flatten(2)
    return (out_TBD[:, 0] if qkv_format == "thd" else to_time_first(out_TBD)).contiguous()


def zigzag_positions(length: int, cp_size: int, cp_rank: int) -> torch.Tensor:
    """Returns the positions of a sequence that one context-parallel rank holds.

    The sequence is cut into 2 * cp_size chunks. Rank r holds the r-th from the front and the r-th from the back.
    """
    positions = torch.arange(length)
    if cp_size == 1:
        return positions
    if length % (2 * cp_size):
        raise ValueError(
            f"Context parallelism over {cp_size} ranks needs lengths in multiples of {2 * cp_size}: {length}"
        )
    return positions.view(2 * cp_size, length // (2 * cp_size))[[cp_rank, -1 - cp_rank]].flatten()


def _check_context_parallel(layer: Any, given: dict[str, Any], qkv_format: str, window: tuple[float, float]) -> None:
    """Raises for the settings that TE refuses on a GPU, so that a rehearsal fails where the real run would."""
    exchange = layer.cp_comm_type
    if layer.softmax_offset is not None and exchange != "a2a":
        raise ValueError(
            f"TE runs attention sinks under context parallelism only with cp_comm_type='a2a': {exchange!r}"
        )
    if window[0] != torch.inf and exchange not in ("a2a", "all_gather"):
        raise ValueError(
            "TE runs a sliding window under context parallelism only with cp_comm_type 'a2a' or 'all_gather': "
            f"{exchange!r}"
        )
    if qkv_format == "thd" and any(given.get(f"cu_seqlens_{side}_padded") is None for side in ("q", "kv")):
        raise ValueError("TE needs cu_seqlens_q_padded and cu_seqlens_kv_padded under context parallelism.")
    if getattr(getattr(layer, "load_balancing_strategy", None), "name", "") == "NO_LOAD_BALANCE":
        refuse("context parallelism without the zig-zag cut")


def _packed_lengths(given: dict[str, Any]) -> list[tuple[int, int]]:
    """Returns each packed sequence's length over all context ranks, without and with its padding."""

    def lengths(side: str) -> list[tuple[int, int]]:
        real, padded = given.get(f"cu_seqlens_{side}"), given.get(f"cu_seqlens_{side}_padded")
        if real is None or real.dtype != torch.int32:
            raise ValueError(f"Packed attention needs cu_seqlens_{side} as an int32 tensor.")
        return list(zip(real.diff().tolist(), (real if padded is None else padded).diff().tolist(), strict=True))

    if lengths("q") != lengths("kv"):
        refuse("attention whose queries and keys are packed differently")
    return lengths("q")


def _window(mask_type: str, window_size: tuple[int, int]) -> tuple[float, float]:
    """Returns how many positions a query sees to its left and to its right."""
    left, right = (torch.inf if reach < 0 else reach for reach in window_size)
    if "causal" in mask_type:
        return left, 0
    return (left, torch.inf) if tuple(window_size) == (-1, 0) else (left, right)  # (-1, 0) is a causal layer's default


def _attend_to_sequences(
    layer: Any,
    q_TBHD: Tensor,
    k_TBHD: Tensor,
    v_TBHD: Tensor,
    lengths: list[tuple[int, int]],
    window: tuple[float, float],
) -> Tensor:
    """Gathers the keys and values of all context ranks, and runs attention within each sequence."""
    group = layer.cp_group
    cp_size, cp_rank = (1, 0) if group is None else (group.size(), group.rank())
    bounds = [0, *torch.tensor([padded // cp_size for _, padded in lengths]).cumsum(0).tolist()]
    if bounds[-1] > len(q_TBHD):
        raise ValueError(f"cu_seqlens gives this rank {bounds[-1]} tokens, but it holds {len(q_TBHD)}.")
    # Keys and values travel together, so that the backward pass has one collective and no order to agree on.
    kv_TBHD = torch.cat([k_TBHD, v_TBHD], dim=-1).float()
    kv_CTBHD = kv_TBHD[None] if cp_size == 1 else _GatherFromRanks.apply(kv_TBHD, group)

    outputs = []
    for (start, end), (real, padded) in zip(pairwise(bounds), lengths, strict=True):
        held = [zigzag_positions(padded, cp_size, rank).to(q_TBHD.device) for rank in range(cp_size)]
        query_Q1, key_K = held[cp_rank][:, None], torch.cat(held)
        visible_QK = (query_Q1 - key_K <= window[0]) & (key_K - query_Q1 <= window[1])
        visible_QK &= (key_K < real) & (query_Q1 < real)
        k_KBHD, v_KBHD = kv_CTBHD[:, start:end].flatten(0, 1).split([k_TBHD.shape[-1], v_TBHD.shape[-1]], dim=-1)
        outputs.append(_attend(layer, q_TBHD[start:end].float(), k_KBHD, v_KBHD, visible_QK))
    outputs.append(outputs[0].new_zeros(len(q_TBHD) - bounds[-1], *outputs[0].shape[1:]))
    return torch.cat(outputs).to(q_TBHD.dtype)


def _attend(layer: Any, q_QBHD: Tensor, k_KBHD: Tensor, v_KBHD: Tensor, visible_QK: Tensor) -> Tensor:
    """Computes masked attention for one sequence. A query that sees no key, as padding does, gives zeros."""
    q_BHQD, k_BHKD, v_BHKD = (x.permute(1, 2, 0, 3) for x in (q_QBHD, k_KBHD, v_KBHD))
    mask = visible_QK
    if layer.softmax_offset is not None:
        # A sink is one more key, whose score is the head's offset and whose value is zero.
        k_BHKD, v_BHKD = F.pad(k_BHKD, (0, 0, 0, 1)), F.pad(v_BHKD, (0, 0, 0, 1))
        sink_HQ1 = layer.softmax_offset.float().view(-1, 1, 1).expand(-1, len(visible_QK), 1)
        mask = torch.cat([torch.where(visible_QK, 0.0, -torch.inf).expand(len(sink_HQ1), -1, -1), sink_HQ1], dim=-1)

    dropout = layer.attention_dropout if layer.training else 0.0
    backend = layer.unfused_attention  # every release keeps the scale and the dropout stream here
    with backend.attention_dropout_ctx() if dropout else contextlib.nullcontext():
        out_BHQD = F.scaled_dot_product_attention(
            q_BHQD, k_BHKD, v_BHKD, mask, dropout_p=dropout, scale=backend.softmax_scale, enable_gqa=True
        )
    return out_BHQD.permute(2, 0, 1, 3)


class _GatherFromRanks(torch.autograd.Function):
    """Stacks every rank's tensor, and in the backward pass sums all ranks' gradients for this rank's part."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        parts = [torch.empty_like(x) for _ in range(group.size())]
        dist.all_gather(parts, x, group=group)
        return torch.stack(parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[ctx.group.rank()], None
