"""Compares Transformer Engine's attention, on the CPU runtime, with attention written out query by query."""

from itertools import product

import pytest
import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from torch.testing import assert_close

HEADS, KV_HEADS, WIDTH, SCALE = 6, 2, 5, 0.7
REAL, PADDED = [7, 1, 12], [8, 4, 12]
VARIANTS = list(product([None, 2], [False, True]))  # window, sinks


def oracle(q, k, v, window, sinks):
    """Computes attention over one sequence: [tokens, heads, width] -> [tokens, heads * width]."""
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (k, v))
    rows = []
    for i in range(len(q)):
        seen = slice(0 if window is None else max(0, i - window), i + 1)
        weights = ((k[seen] * q[i]).sum(-1) * SCALE).exp()
        total = weights.sum(0) + (0 if sinks is None else sinks.exp())
        rows.append(((weights / total)[..., None] * v[seen]).sum(0).flatten())
    return torch.stack(rows)


def packed_oracle(qkv, window, sinks):
    rows = []
    for real, padded, *parts in zip(REAL, PADDED, *(x.split(PADDED) for x in qkv), strict=True):
        rows += [oracle(*(x[:real] for x in parts), window, sinks), torch.zeros(padded - real, HEADS * WIDTH)]
    return torch.cat(rows)


def make_layer(window=None, sinks=False, **options):
    layer = te.DotProductAttention(
        HEADS,
        WIDTH,
        num_gqa_groups=KV_HEADS,
        softmax_scale=SCALE,
        window_size=None if window is None else (window, 0),
        softmax_type="learnable" if sinks else "vanilla",
        **options,
    )
    if sinks:
        layer.softmax_offset.data.normal_()
    return layer


def make_qkv(*shape):
    return [torch.randn(*shape, heads, WIDTH, requires_grad=True) for heads in (HEADS, KV_HEADS, KV_HEADS)]


def packing():
    real, padded = (torch.tensor([0, *lengths]).cumsum(0).int() for lengths in (REAL, PADDED))
    bounds = {
        "cu_seqlens_q": real,
        "cu_seqlens_kv": real,
        "cu_seqlens_q_padded": padded,
        "cu_seqlens_kv_padded": padded,
    }
    return {"qkv_format": "thd", "attn_mask_type": "padding_causal", **bounds}


def compare(got, want, inputs, rows=None):
    """With `rows`, `got` is this rank's share of `want`, and the ranks' gradients add up to the whole."""
    grad = torch.randn_like(want)
    share = slice(None) if rows is None else rows
    assert_close(got, want[share])
    got_grads = [g.contiguous() for g in torch.autograd.grad(got, inputs, grad[share])]
    for got_grad in got_grads if rows is not None else ():
        dist.all_reduce(got_grad)
    assert_close(got_grads, list(torch.autograd.grad(want, inputs, grad)))


def check_attention():
    for window, sinks in VARIANTS:
        layer = make_layer(window, sinks)
        qkv = make_qkv(sum(PADDED))
        want = packed_oracle(qkv, window, layer.softmax_offset)
        compare(layer(*qkv, **packing()), want, [*qkv, *layer.parameters()])

        for layout, batch_dim in (("bshd", 0), ("sbhd", 1)):
            qkv = make_qkv(5, 7)
            samples = zip(*(x.unbind(batch_dim) for x in qkv), strict=True)
            want = torch.stack([oracle(*sample, window, layer.softmax_offset) for sample in samples], batch_dim)
            compare(layer(*qkv, qkv_format=layout), want, [*qkv, *layer.parameters()])


def check_attention_under_context_parallelism():
    packed_rows = [[0, 1, 6, 7, 8, 11, 12, 13, 14, 21, 22, 23], [2, 3, 4, 5, 9, 10, 15, 16, 17, 18, 19, 20]]
    for window, sinks in VARIANTS:
        layer = make_layer(window, sinks, cp_group=dist.group.WORLD, cp_comm_type="a2a")
        qkv, rows = make_qkv(sum(PADDED)), packed_rows[dist.get_rank()]
        want = packed_oracle(qkv, window, layer.softmax_offset)
        compare(layer(*(x[rows] for x in qkv), **packing()), want, [*qkv, *layer.parameters()], rows)

        qkv, rows = make_qkv(8, 1), rows[:4]
        want = oracle(*(x[:, 0] for x in qkv), window, layer.softmax_offset)[:, None]
        compare(layer(*(x[rows] for x in qkv)), want, [*qkv, *layer.parameters()], rows)


def check_attention_refusals():
    qkv = make_qkv(4, 1)
    with pytest.raises(NotImplementedError, match="core_attention_bias"):
        make_layer()(*qkv, core_attention_bias_type="post_scale_bias", core_attention_bias=torch.ones(1, HEADS, 4, 4))
    with pytest.raises(NotImplementedError, match="arbitrary"):
        make_layer()(*qkv, attn_mask_type="arbitrary")
    for as_on_a_gpu in ({"sinks": True}, {"window": 2}):
        with pytest.raises(ValueError, match="cp_comm_type"):
            make_layer(**as_on_a_gpu, cp_group=dist.group.WORLD, cp_comm_type="p2p")(*qkv)
