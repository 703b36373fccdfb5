"""Attention of one new token a sequence over a paged KV cache: the plain torch version, and the choice of kernel.

A layer's cache is a row of slots, one for each token, in pages of `page_size`. A sequence numbers its tokens from
`first` to `end`, and token i lives in page `table[i // page_size]`. The new token is the last.

Shapes: B sequences; N query heads; M key heads; D head size; V value head size; P pages of a sequence; S cache slots;
K keys; U = N / M.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_bridge.adapters.self_check import compare_with_reference
from lora_bridge.ops.registry import FastPath

# The plain version copies the keys that it reads. It takes this many values at a time, which stay in a CPU's cache.
_GATHERED_ELEMENTS = {"cpu": 2**19, "other": 2**26}
# The kernel holds whole heads in shared memory. Latent attention's one head is too large for that.
_LARGEST_HEAD = 512


class LayerCache(NamedTuple):
    key_SMD: Tensor
    value_SMV: Tensor


@dataclass(frozen=True)
class PageTable:
    """Says where a batch's keys are in the cache, for all the layers with one `window`.

    `most_keys` has an upper bound on each sequence's length, so the host can size the work without reading `end_B`.
    """

    table_BP: Tensor
    first_B: Tensor
    end_B: Tensor
    page_size: int
    window: int | None
    most_keys: Sequence[int]
    _chunks: dict[tuple[int, int], list] = field(default_factory=dict, init=False)

    @property
    def most_visible(self) -> int:
        return min(max(self.most_keys), self.window or sys.maxsize)

    @cached_property
    def last_slots_B(self) -> Tensor:
        return self._slots(slice(None), self.end_B[:, None] - 1)[:, 0]

    @cached_property
    def since_chunk_start(self) -> "PageTable":
        """The same table for chunked attention, in which a sequence seems to start anew every `window` tokens."""
        assert self.window is not None
        last_B = self.end_B - 1
        return replace(self, first_B=last_B - (last_B - self.first_B) % self.window)

    def chunks(self, max_keys: int, num_key_heads: int) -> list[tuple[slice, Tensor, Tensor]]:
        """Cuts the batch into chunks of about `max_keys` keys, so that short sequences are not padded to long ones.

        A chunk is a slice of the sequences, the [B, M, K] indices of their keys in a cache viewed as [S * M, D], and a
        mask that is -inf on padding. Padding repeats the first key, since an unwritten slot may hold a NaN, which no
        mask removes.
        """
        if (max_keys, num_key_heads) not in self._chunks:
            self._chunks[max_keys, num_key_heads] = list(self._cut(max_keys, num_key_heads))
        return self._chunks[max_keys, num_key_heads]

    def _cut(self, max_keys: int, num_key_heads: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        widths = [min(count, self.window or count) for count in self.most_keys]
        heads_M1 = torch.arange(num_key_heads, device=self.end_B.device)[:, None]
        start = 0
        for end in range(1, len(widths) + 1):
            if end == len(widths) or (end + 1 - start) * max(widths[start : end + 1]) > max_keys:
                part = slice(start, end)
                tokens_BK = self.end_B[part, None] + torch.arange(-max(widths[part]), 0, device=self.end_B.device)
                first_B1 = self.first_B[part, None]
                mask_BK = torch.zeros_like(tokens_BK, dtype=torch.float32).masked_fill_(
                    tokens_BK < first_B1, -torch.inf
                )
                slots_BK = self._slots(part, tokens_BK.maximum(first_B1))
                yield part, slots_BK[:, None] * num_key_heads + heads_M1, mask_BK[:, None, None]
                start = end

    def _slots(self, rows: slice, tokens_BK: Tensor) -> Tensor:
        pages_BK = self.table_BP[rows].gather(1, tokens_BK // self.page_size).long()
        return pages_BK * self.page_size + tokens_BK % self.page_size


def store(key_BMD: Tensor, value_BMV: Tensor, cache: LayerCache, pages: PageTable) -> None:
    """Writes each sequence's new key and value."""
    cache.key_SMD.index_copy_(0, pages.last_slots_B, key_BMD)
    cache.value_SMV.index_copy_(0, pages.last_slots_B, value_BMV)


def attend(query_BND: Tensor, cache: LayerCache, pages: PageTable, scale: float, sinks_N: Tensor | None) -> Tensor:
    """Computes each query's attention over its sequence's keys, as [B, N, V]. A sink is a logit with no value."""
    _, num_key_heads, value_size = cache.value_SMV.shape
    sizes = (query_BND.shape[1], num_key_heads, query_BND.shape[2], value_size)
    if max(sizes[2:]) > _LARGEST_HEAD or not PAGED_ATTENTION.works(query_BND.device, query_BND.dtype, *sizes):
        return plain_attend(query_BND, cache, pages, scale, sinks_N)
    from lora_bridge.ops.kernels import attention

    return attention.attend(query_BND, cache, pages, scale, sinks_N)


def plain_attend(
    query_BND: Tensor, cache: LayerCache, pages: PageTable, scale: float, sinks_N: Tensor | None
) -> Tensor:
    """Computes `attend` in plain torch. Scores are in fp32, as in training: bf16 rounds whole units off a large one."""
    num_key_heads = cache.key_SMD.shape[1]
    keys, values = (x.flatten(0, 1) for x in cache)
    dtype = torch.promote_types(query_BND.dtype, torch.float32)
    query_BMUD = (query_BND.to(dtype) * scale).unflatten(1, (num_key_heads, -1))
    max_keys = _GATHERED_ELEMENTS["cpu" if query_BND.is_cpu else "other"] // cache.key_SMD.stride(0)
    outputs = []
    for part, rows_BMK, mask in pages.chunks(max_keys, num_key_heads):
        scores = (query_BMUD[part] @ F.embedding(rows_BMK, keys).to(dtype).mT).add_(mask)
        if sinks_N is None:
            weights = scores.softmax(3)
        else:
            sinks = sinks_N.to(dtype).view(num_key_heads, -1, 1).expand(len(scores), -1, -1, -1)
            weights = torch.cat([scores, sinks], dim=3).softmax(3)[..., :-1]
        # A weighted sum of the cache's rows where they lie, with no copy.
        rows = rows_BMK[:, :, None].expand_as(weights).flatten(0, 2)
        outputs.append(
            F.embedding_bag(rows, values, mode="sum", per_sample_weights=weights.flatten(0, 2).to(values.dtype))
        )
    return torch.cat(outputs).unflatten(0, query_BND.shape[:2])


def rotate_and_store(
    query_BND: Tensor, key_BMD: Tensor, value_BMD: Tensor, cos: Tensor, sin: Tensor, cache: LayerCache, pages: PageTable
) -> Tensor:
    """Applies the rotary embedding, stores the new key and value, and returns the queries.

    Feature i turns with feature i + D / 2, by the angle whose cosine is `cos[:, i]`.
    """
    rotate = plain_rotate_and_store
    if ROTATE_AND_STORE.works(query_BND.device, query_BND.dtype):
        from lora_bridge.ops.kernels.attention import rotate_and_store as rotate  # type: ignore[no-redef]
    return rotate(query_BND, key_BMD, value_BMD, cos, sin, cache, pages)


def plain_rotate_and_store(
    query_BND: Tensor, key_BMD: Tensor, value_BMD: Tensor, cos: Tensor, sin: Tensor, cache: LayerCache, pages: PageTable
) -> Tensor:
    cos, sin = (x[:, None, : query_BND.shape[2] // 2] for x in (cos, sin))

    def rotated(x: Tensor) -> Tensor:
        low, high = x.chunk(2, dim=2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)

    store(rotated(key_BMD), value_BMD, cache, pages)
    return rotated(query_BND)


def _example_pages(device: torch.device, window: int | None) -> PageTable:
    """Returns the self-checks' two sequences, in shuffled pages: a very short one, and one long enough to be split."""
    table_BP = (torch.arange(40, dtype=torch.int32, device=device) * 7 % 20).view(2, 20).roll(1, dims=1)
    first_B, end_B = torch.tensor([[14, 3], [17, 300]], device=device)
    return PageTable(table_BP, first_B, end_B, 16, window, [3, 300])


def _check_attention(
    device: torch.device, dtype: torch.dtype, heads: int = 8, key_heads: int = 2, size: int = 64, value_size: int = 64
) -> None:
    from lora_bridge.ops.kernels import attention

    def run(function: Callable[..., Tensor], draw: Callable[..., Tensor]) -> Tensor:
        shapes = ((2, heads, size), (320, key_heads, size), (320, key_heads, value_size), (heads,))
        query, key, value, sinks_N = (draw(*shape).detach().to(dtype) for shape in shapes)
        cases = ((None, None), (None, sinks_N + 5), (21, sinks_N + 3))
        cache = LayerCache(key, value)
        return torch.cat([function(query, cache, _example_pages(device, w), 2 / size**0.5, s) for w, s in cases])

    compare_with_reference(partial(run, attention.attend), partial(run, plain_attend), device, dtype)


def _check_rotation(device: torch.device, dtype: torch.dtype) -> None:
    from lora_bridge.ops.kernels import attention

    def run(function: Callable[..., Tensor], draw: Callable[..., Tensor]) -> Tensor:
        shapes = ((2, 6, 24), (2, 3, 24), (2, 3, 24), (2, 24), (2, 24))
        cache = LayerCache(*torch.zeros(2, 320, 3, 24, device=device, dtype=dtype))
        query = function(*(draw(*shape).detach().to(dtype) for shape in shapes), cache, _example_pages(device, None))
        return torch.cat([x.flatten() for x in (query, *cache)])

    compare_with_reference(
        partial(run, attention.rotate_and_store), partial(run, plain_rotate_and_store), device, dtype
    )


PAGED_ATTENTION = FastPath("paged attention", _check_attention)
ROTATE_AND_STORE = FastPath("RoPE and cache write", _check_rotation)
