"""Decode attention over a paged KV cache, and the rotary embedding and cache write that come before it.

ops/paged.py describes the cache. Shapes: B sequences; N query heads; M key heads; U = N / M; D head size; V value head
size; P pages of a sequence; S cache slots; X splits of a sequence's keys.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor, float32

from lora_bridge.ops.kernels import block_size, launching_on

if TYPE_CHECKING:
    from lora_bridge.ops.paged import LayerCache, PageTable

# The keys are split until there are this many programs, which fills the largest GPUs several times over.
_PROGRAMS = 2048
_KEYS_PER_SPLIT = 256


def attend(query_BND: Tensor, cache: "LayerCache", pages: "PageTable", scale: float, sinks_N: Tensor | None) -> Tensor:
    """Computes each sequence's attention over its cached pages, and returns [B, N, V].

    With few sequences, each one's keys are split, and a second launch merges the parts.
    """
    num_rows, num_heads, head_size = query_BND.shape
    _, num_key_heads, value_size = cache.value_SMV.shape
    group = num_heads // num_key_heads
    num_splits = max(1, min(triton.cdiv(pages.most_visible, _KEYS_PER_SPLIT), _PROGRAMS // (num_rows * num_key_heads)))
    output_BNV = query_BND.new_empty(num_rows, num_heads, value_size)
    parts_BNXV, totals_BNX = output_BNV, None
    if num_splits > 1:
        parts_BNXV = query_BND.new_empty(num_rows, num_heads, num_splits, value_size, dtype=float32)
        totals_BNX = query_BND.new_empty(num_rows, num_heads, num_splits, dtype=float32)
    key_bytes = block_size(max(head_size, value_size)) * query_BND.element_size()
    with launching_on(query_BND):
        attention_kernel[(num_key_heads, num_splits, num_rows)](
            query_BND.contiguous(),
            *cache,
            pages.table_BP,
            pages.first_B,
            pages.end_B,
            sinks_N,
            parts_BNXV,
            totals_BNX,
            scale,
            pages.table_BP.stride(0),
            WINDOW=pages.window or 0,
            PAGE=pages.page_size,
            KEY_HEADS=num_key_heads,
            GROUP=group,
            HEAD=head_size,
            VALUE=value_size,
            BLOCK_U=block_size(group),
            BLOCK_D=block_size(head_size),
            BLOCK_V=block_size(value_size),
            BLOCK_K=max(16, min(64, 2**14 // key_bytes)),
        )
        if num_splits > 1:
            merge_kernel[(num_rows * num_heads,)](
                parts_BNXV,
                totals_BNX,
                output_BNV,
                num_splits,
                VALUE=value_size,
                BLOCK_X=block_size(num_splits),
                BLOCK_V=block_size(value_size),
            )
    return output_BNV


def rotate_and_store(
    query_BND: Tensor,
    key_BMD: Tensor,
    value_BMD: Tensor,
    cos: Tensor,
    sin: Tensor,
    cache: "LayerCache",
    pages: "PageTable",
) -> Tensor:
    """Returns the rotated queries, and writes the rotated key and the value to each sequence's last slot."""
    num_rows, num_heads, head_size = query_BND.shape
    num_key_heads = key_BMD.shape[1]
    rotated_BND = query_BND.new_empty(query_BND.shape)
    with launching_on(query_BND):
        rotate_kernel[(num_rows,)](
            *(x.contiguous() for x in (query_BND, key_BMD, value_BMD, cos, sin)),
            rotated_BND,
            *cache,
            pages.table_BP,
            pages.end_B,
            pages.table_BP.stride(0),
            ANGLES=cos.shape[1],
            PAGE=pages.page_size,
            HEADS=num_heads,
            KEY_HEADS=num_key_heads,
            HALF=head_size // 2,
            BLOCK_N=triton.next_power_of_2(num_heads),
            BLOCK_M=triton.next_power_of_2(num_key_heads),
            BLOCK_HALF=triton.next_power_of_2(head_size // 2),
            enable_fp_fusion=False,
        )
    return rotated_BND


@triton.jit(do_not_specialize=["table_stride"])
def attention_kernel(
    query_BND,
    key_SMD,
    value_SMV,
    table_BP,
    first_B,
    end_B,
    sinks_N,
    parts_BNXV,
    totals_BNX,
    scale,
    table_stride,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_U: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """An online softmax over one split of one sequence's keys, for all the query heads that share a key head."""
    key_head, split, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    num_splits = tl.num_programs(1)
    first, end = tl.load(first_B + row), tl.load(end_B + row)
    if WINDOW > 0:
        first = tl.maximum(first, end - WINDOW)
    share = tl.cdiv(tl.cdiv(end - first, num_splits), BLOCK_K) * BLOCK_K
    first += split * share
    end = tl.minimum(end, first + share)

    members, features, value_features = tl.arange(0, BLOCK_U), tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_V)
    heads = key_head * GROUP + members
    query_rows = row * KEY_HEADS * GROUP + heads
    query_at = query_BND + query_rows[:, None] * HEAD + features[None, :]
    query = tl.load(query_at, mask=(members[:, None] < GROUP) & (features[None, :] < HEAD), other=0.0)
    largest = tl.full((BLOCK_U,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_U,), tl.float32)
    if sinks_N is not None:
        # A sink is a key with no value. The first split starts as if it had seen it.
        sinks = tl.load(sinks_N + heads, mask=members < GROUP, other=0.0).to(tl.float32)
        largest = tl.where(split == 0, sinks, largest)
        total = tl.where(split == 0, 1.0, total)
    output = tl.zeros((BLOCK_U, BLOCK_V), tl.float32)
    for start in range(first, end, BLOCK_K):
        keys = start + tl.arange(0, BLOCK_K)
        page = tl.load(table_BP + row * table_stride + keys // PAGE, mask=keys < end, other=0)
        cache_rows = ((page.to(tl.int64) * PAGE + keys % PAGE) * KEY_HEADS + key_head)[:, None]
        key_mask = (keys[:, None] < end) & (features[None, :] < HEAD)
        key = tl.load(key_SMD + cache_rows * HEAD + features[None, :], mask=key_mask, other=0.0)
        value_mask = (keys[:, None] < end) & (value_features[None, :] < VALUE)
        value = tl.load(value_SMV + cache_rows * VALUE + value_features[None, :], mask=value_mask, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(keys[None, :] < end, scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp(scores - new_largest[:, None])
        shrink = tl.exp(largest - new_largest)
        total = total * shrink + tl.sum(weights, 1)
        output = tl.dot(weights.to(value.dtype), value, output * shrink[:, None], input_precision="ieee")
        largest = new_largest

    # Any split with a key has a total of at least 1. One with none gives zeros, and a log-sum-exp of -inf.
    total = tl.where(total == 0, 1.0, total)
    parts = query_rows * num_splits + split
    inside = (members[:, None] < GROUP) & (value_features[None, :] < VALUE)
    output = (output / total[:, None]).to(parts_BNXV.dtype.element_ty)
    tl.store(parts_BNXV + parts[:, None] * VALUE + value_features[None, :], output, mask=inside)
    if totals_BNX is not None:
        tl.store(totals_BNX + parts, largest + tl.log(total), mask=members < GROUP)


@triton.jit(do_not_specialize=["num_splits"])
def merge_kernel(
    parts_BNXV, totals_BNX, output_BNV, num_splits, VALUE: tl.constexpr, BLOCK_X: tl.constexpr, BLOCK_V: tl.constexpr
):
    """Averages one head's splits, each weighted by its share of the softmax's denominator."""
    head, splits, features = tl.program_id(0), tl.arange(0, BLOCK_X), tl.arange(0, BLOCK_V)
    parts = head * num_splits + splits
    totals = tl.load(totals_BNX + parts, mask=splits < num_splits, other=float("-inf"))
    weights = tl.exp(totals - tl.max(totals, 0))
    inside = (splits[:, None] < num_splits) & (features[None, :] < VALUE)
    values = tl.load(parts_BNXV + parts[:, None] * VALUE + features[None, :], mask=inside, other=0.0)
    output = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output_BNV + head * VALUE + features, output.to(output_BNV.dtype.element_ty), mask=features < VALUE)


@triton.jit
def _rounded_multiply(x, y):
    return (x.to(tl.float32) * y.to(tl.float32)).to(x.dtype).to(tl.float32)


@triton.jit
def _rotate_heads(source, target, cos, sin, HEADS, HALF, BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr):
    """Rounds where transformers does, so that the sampler's queries and keys are the trainer's in 16 bits too."""
    heads, features = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    at = heads * 2 * HALF + features
    inside = (heads < HEADS) & (features < HALF)
    low, high = tl.load(source + at, mask=inside, other=0.0), tl.load(source + at + HALF, mask=inside, other=0.0)
    tl.store(target + at, (_rounded_multiply(low, cos) - _rounded_multiply(high, sin)).to(low.dtype), mask=inside)
    tl.store(
        target + at + HALF, (_rounded_multiply(high, cos) + _rounded_multiply(low, sin)).to(low.dtype), mask=inside
    )


@triton.jit(do_not_specialize=["table_stride"])
def rotate_kernel(
    query_BND,
    key_BMD,
    value_BMD,
    cos,
    sin,
    rotated_BND,
    key_SMD,
    value_SMD,
    table_BP,
    end_B,
    table_stride,
    ANGLES: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
):
    row, features = tl.program_id(0), tl.arange(0, BLOCK_HALF)[None, :]
    row_cos = tl.load(cos + row * ANGLES + features, mask=features < HALF, other=0.0)
    row_sin = tl.load(sin + row * ANGLES + features, mask=features < HALF, other=0.0)
    queries = row * HEADS * 2 * HALF
    _rotate_heads(query_BND + queries, rotated_BND + queries, row_cos, row_sin, HEADS, HALF, BLOCK_N, BLOCK_HALF)

    last = tl.load(end_B + row) - 1
    slot = tl.load(table_BP + row * table_stride + last // PAGE).to(tl.int64) * PAGE + last % PAGE
    width: tl.constexpr = KEY_HEADS * 2 * HALF
    _rotate_heads(key_BMD + row * width, key_SMD + slot * width, row_cos, row_sin, KEY_HEADS, HALF, BLOCK_M, BLOCK_HALF)
    at = tl.arange(0, BLOCK_M * 2 * BLOCK_HALF)
    tl.store(value_SMD + slot * width + at, tl.load(value_BMD + row * width + at, mask=at < width), mask=at < width)
