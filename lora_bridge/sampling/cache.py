"""A KV cache that holds each prompt once, however many rows continue it.

Shapes: G prompts; R rows per prompt, at most; L live rows; N query heads; M key heads; U = N / M; D head size;
P prompt keys, padded on the left; T a row's own keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lora_bridge.models.huggingface.attention import AttentionLayer, AttentionPattern, causal_attention

# A row's own keys get room as they need it, at most this many at a time: short answers never pay for long ones.
_GROWTH = 256


@dataclass
class _LayerCache:
    """Keys and values, in that order. Under a sliding window `own` is a ring: attention does not care for order."""

    prompts: list[Tensor]  # [G, M, P, D]
    own: list[Tensor]  # [L or more, M, T or more, D]


class GroupCache:
    """The attention pattern for decoding: the model gets one token of each live row, as a sequence of L tokens."""

    def __init__(self, prompt_lengths: Sequence[int], group_sizes: Sequence[int], device: torch.device) -> None:
        self._lengths, self._width = list(prompt_lengths), max(group_sizes)
        self._layers: dict[int, _LayerCache] = {}
        self._num_own = 0
        self._lengths_G = torch.tensor(self._lengths, device=device)
        self._is_padding_GP = torch.arange(max(self._lengths), 0, -1, device=device) > self._lengths_G[:, None]
        # Each row's cell in a G x R grid, in which a prompt's rows meet its keys in one product.
        cells = [group * self._width + row for group, size in enumerate(group_sizes) for row in range(size)]
        self._cells_L = torch.tensor(cells, device=device)

    @property
    def groups_L(self) -> Tensor:
        return self._cells_L // self._width

    def prefill(self, groups: Sequence[int], num_common: int) -> AttentionPattern:
        """The pattern for a forward pass over the tokens that start all these prompts, then the rest of each."""
        lengths = [num_common, *(self._lengths[group] - num_common for group in groups)]

        def attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if layer.index not in self._layers:
                self._layers[layer.index] = self._empty_layer(layer, key, value)
            queries, keys, values = (x.split(lengths, dim=2) for x in (query, key, value))
            outputs = [causal_attention(layer, queries[0], keys[0], values[0])] if num_common else []
            for run, group in enumerate(groups, start=1):
                whole = [torch.cat([x[0], x[run]], dim=2) for x in (keys, values)]
                for stored_GMPD, new in zip(self._layers[layer.index].prompts, whole, strict=True):
                    kept = min(new.shape[2], stored_GMPD.shape[2])
                    stored_GMPD[group, :, -kept:] = new[0, :, -kept:]
                outputs.append(causal_attention(layer, queries[run], *whole))
            return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)

        return attend

    def advance(self) -> Tensor:
        """Starts the next token of every live row, and returns the tokens' positions."""
        self._num_own += 1
        return self._lengths_G[self.groups_L] + (self._num_own - 1)

    def drop(self, finished: Sequence[bool]) -> list[int]:
        """Returns the rows that go on, in their new order. The last rows fill the gaps, so that few are copied."""
        num_live = len(finished) - sum(finished)
        gaps = [row for row in range(num_live) if finished[row]]
        movers = [row for row in range(num_live, len(finished)) if not finished[row]]
        order = list(range(num_live))
        for gap, mover in zip(gaps, movers, strict=True):
            order[gap] = mover
        if gaps:
            into, out_of = torch.tensor([gaps, movers], device=self._cells_L.device)
            for stored in (self._cells_L, *(own for layer in self._layers.values() for own in layer.own)):
                stored[into] = stored[out_of]
        self._cells_L = self._cells_L[:num_live]
        return order

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        own_key_LMTD, own_value_LMTD = self._append(layer, key, value)
        num_rows, num_key_heads, num_own, _ = own_key_LMTD.shape
        query_LMUD = query[0].transpose(0, 1).unflatten(1, (num_key_heads, -1))
        key_GMPD, value_GMPD = self._layers[layer.index].prompts
        num_seen = key_GMPD.shape[2] if layer.window is None else min(key_GMPD.shape[2], layer.window - num_own)

        scores = [_scores(query_LMUD, own_key_LMTD) * layer.scale]
        if num_seen:
            grid = _scores(self._to_grid(query_LMUD), key_GMPD[:, :, -num_seen:]) * layer.scale
            grid.masked_fill_(self._is_padding_GP[:, None, None, -num_seen:], -torch.inf)
            scores.append(self._from_grid(grid))
        if layer.sinks_N is not None:
            scores.append(layer.sinks_N.float().view(num_key_heads, -1, 1).expand(num_rows, -1, -1, -1))
        weights = torch.cat(scores, dim=3).softmax(3).to(value.dtype)

        output_LMUD = weights[..., :num_own] @ own_value_LMTD
        if num_seen:
            grid = self._to_grid(weights[..., num_own : num_own + num_seen]) @ value_GMPD[:, :, -num_seen:]
            output_LMUD += self._from_grid(grid)
        return output_LMUD.flatten(1, 2)[None]

    def _empty_layer(self, layer: AttentionLayer, key: Tensor, value: Tensor) -> _LayerCache:
        longest = max(self._lengths)
        num_keys = min(longest, layer.window or longest)
        return _LayerCache(
            prompts=[x.new_zeros(len(self._lengths), x.shape[1], num_keys, x.shape[3]) for x in (key, value)],
            own=[x.new_empty(len(self._cells_L), x.shape[1], 0, x.shape[3]) for x in (key, value)],
        )

    def _append(self, layer: AttentionLayer, key: Tensor, value: Tensor) -> list[Tensor]:
        """Stores the new token, and returns the keys and the values that the live rows see of their own."""
        own, num_rows = self._layers[layer.index].own, len(self._cells_L)
        num_seen = min(self._num_own, layer.window or self._num_own)
        for index, new in enumerate((key, value)):
            _, num_heads, room, size = own[index].shape
            if num_seen > room:
                more = min(max(room, 8), _GROWTH, layer.window - room if layer.window else _GROWTH)
                own[index] = torch.cat([own[index][:num_rows], new.new_empty(num_rows, num_heads, more, size)], dim=2)
            own[index][:num_rows, :, (self._num_own - 1) % num_seen] = new[0].transpose(0, 1)
        return [stored[:num_rows, :, :num_seen] for stored in own]

    def _to_grid(self, rows: Tensor) -> Tensor:
        """[L, M, U, X] to [G, M, R * U, X], with zeros for the rows that have finished."""
        grid = rows.new_zeros(len(self._lengths) * self._width, *rows.shape[1:]).index_copy_(0, self._cells_L, rows)
        return grid.unflatten(0, (-1, self._width)).transpose(1, 2).flatten(2, 3)

    def _from_grid(self, grid: Tensor) -> Tensor:
        return grid.unflatten(2, (self._width, -1)).transpose(1, 2).flatten(0, 1).index_select(0, self._cells_L)


def _scores(query: Tensor, key: Tensor) -> Tensor:
    """In fp32, as in the trainer's fused attention: bf16 rounds whole units off a large score."""
    if query.is_cuda and torch.version.hip is None and query.dtype != torch.float32:
        scores = torch.bmm(query.flatten(0, 1), key.flatten(0, 1).mT, out_dtype=torch.float32)
        return scores.unflatten(0, query.shape[:2])
    return query.float() @ key.float().mT
