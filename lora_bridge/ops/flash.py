"""Causal attention over many segments of tokens in one call of torch's flash kernel, with windows and sinks.

The public `varlen_attn` gives no gradient through its log-sum-exp, which sinks need, so this calls its two operators.

Shapes: S segments; Q queries and K keys of all the segments; N query heads; M key heads; D head size.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class Spans(NamedTuple):
    """Holds FlashAttention's `cu_seqlens` and `max_seqlen`, for the queries and for the keys.

    A segment's queries belong to the same tokens as its last keys.
    """

    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, num_queries: list[int], num_keys: list[int], device: torch.device) -> "Spans":
        starts = (torch.tensor([0, *accumulate(sizes)], dtype=torch.int32) for sizes in (num_queries, num_keys))
        query_starts, key_starts = (x.to(device, non_blocking=True) for x in starts)
        return cls(query_starts, key_starts, max(num_queries), max(num_keys))


def may_have_flash(query: Tensor) -> bool:
    is_half = query.dtype in (torch.bfloat16, torch.float16)
    fits = query.is_cuda and is_half and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    return fits and torch.backends.cuda.flash_sdp_enabled()


def flash_attention(
    query_QND: Tensor,
    key_KMD: Tensor,
    value_KMD: Tensor,
    spans: Spans,
    scale: float,
    window: int | None,
    sinks_N: Tensor | None,
) -> Tensor:
    """Computes causal FlashAttention over packed segments, and returns [Q, N, D]. The sinks get no gradient."""
    options = {"scale": scale, "window_size_left": window - 1 if window else -1, "window_size_right": 0}
    return _Flash.apply(query_QND.contiguous(), key_KMD.contiguous(), value_KMD.contiguous(), spans, options, sinks_N)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: dict, sinks_N: Tensor | None
    ) -> Tensor:
        output_QND, total_NQ, *ctx.random_state, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *spans, 0.0, True, False, **options
        )
        if sinks_N is not None:
            # A sink only adds to the softmax's denominator. Backward rebuilds the weights from the log of that
            # denominator and from the output, so with both corrected it gives the right gradients as it is.
            with_sinks_NQ = torch.logaddexp(total_NQ, sinks_N.float().unsqueeze(1))
            output_QND.mul_((total_NQ - with_sinks_NQ).exp_().T.unsqueeze(2))
            total_NQ = with_sinks_NQ
        ctx.save_for_backward(query, key, value, output_QND, total_NQ)
        ctx.spans, ctx.options = spans, options
        return output_QND

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_QND: Tensor) -> tuple[Tensor | None, ...]:
        gradients = torch.ops.aten._flash_attention_backward(
            grad_QND.contiguous(), *ctx.saved_tensors, *ctx.spans, 0.0, True, *ctx.random_state, **ctx.options
        )
        return *gradients, None, None, None
