"""Prefix-tree attention over a packed row, so that samples with a common start compute it once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_bridge.adapters.self_check import compare_with_reference
from lora_bridge.models.huggingface.attention import AttentionLayer, causal_attention
from lora_bridge.ops.flash import Spans, flash_attention, may_have_flash
from lora_bridge.ops.registry import FastPath


@dataclass(frozen=True)
class TreeAttention:
    """Computes causal attention over a packed row whose samples share prefixes.

    The row is cut into segments of these `lengths`. `paths[i]` lists the segments that segment i attends to: its
    ancestors, then itself.
    """

    lengths: list[int]
    paths: list[list[int]]
    device: torch.device

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        fits = may_have_flash(query) and value.shape[3] <= query.shape[3]
        # The flash kernel has windows but no chunks, which are the same only until a sequence's first chunk ends.
        fits = fits and (not layer.is_chunked or self._spans.most_keys <= (layer.window or 0))
        is_fused = fits and FLASH_ATTENTION.works(query.device, query.dtype, query.shape[3])
        return (self.at_once if is_fused else self.one_by_one)(layer, query, key, value)

    def one_by_one(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys, values = (x.split(self.lengths, dim=2) for x in (query, key, value))
        outputs = []
        for segment, path in enumerate(self.paths):
            seen = (
                x[segment] if len(path) == 1 else torch.cat([x[part] for part in path], dim=2) for x in (keys, values)
            )
            outputs.append(causal_attention(layer, queries[segment], *seen).transpose(1, 2))
        return torch.cat(outputs, dim=1)

    def at_once(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))  # [tokens, heads, size]
        if self._seen_rows is not None:
            key, value = key[self._seen_rows], value[self._seen_rows]
        attend = partial(
            flash_attention, spans=self._spans, scale=layer.scale, window=layer.window, sinks_N=layer.sinks_N
        )
        if missing := key.shape[2] - value.shape[2]:  # Latent attention's values are smaller than its keys.
            return attend(query, key, F.pad(value, (0, missing)))[None, :, :, :-missing]
        return attend(query, key, value).unsqueeze(0)

    @cached_property
    def _spans(self) -> Spans:
        return Spans.of(
            self.lengths, [sum(self.lengths[segment] for segment in path) for path in self.paths], self.device
        )

    @cached_property
    def _seen_rows(self) -> Tensor | None:
        """The token indices of each segment's keys, concatenated. It is None if every segment sees only itself."""
        if all(len(path) == 1 for path in self.paths):
            return None
        starts = [0, *accumulate(self.lengths)]
        rows = [torch.arange(starts[segment], starts[segment + 1]) for path in self.paths for segment in path]
        return torch.cat(rows).to(self.device, non_blocking=True)


def _check_flash(device: torch.device, dtype: torch.dtype, head_size: int = 64) -> None:
    pattern = TreeAttention([9, 1, 14, 6], [[0], [0, 1], [0, 2], [3]], device)
    sinks_N = torch.linspace(-1, 3, 4, device=device)
    layers = [AttentionLayer(0, 0.1, window, sinks) for window, sinks in ((None, None), (4, sinks_N))]

    def run(attend: Callable[..., Tensor], dtype: torch.dtype, draw: Callable[..., Tensor]) -> Tensor:
        inputs = [draw(1, heads, sum(pattern.lengths), head_size).to(dtype) for heads in (4, 2, 2)]
        return torch.cat([attend(layer, *inputs) for layer in layers])

    compare_with_reference(
        partial(run, pattern.at_once, dtype), partial(run, pattern.one_by_one, torch.float32), device, dtype
    )


FLASH_ATTENTION = FastPath(
    "flash attention", _check_flash, lambda device: None if device.type == "cuda" else "it needs a GPU"
)
