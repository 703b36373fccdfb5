"""The attention pattern of a packed row: runs of tokens, each of which sees its path of earlier runs, then itself."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate

import torch
from torch import Tensor

from lora_bridge.adapters.self_check import stands_in
from lora_bridge.models.huggingface.attention import AttentionLayer, causal_attention
from lora_bridge.ops.flash import Spans, flash_attention, may_have_flash


@dataclass(frozen=True)
class PathAttention:
    """A path lists runs by index, and ends with its own."""

    lengths: list[int]
    paths: list[list[int]]
    device: torch.device

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        fits = may_have_flash(query) and value.shape[3] == query.shape[3]
        is_fused = fits and _flash_agrees(query.device, query.dtype, query.shape[3])
        return (self.at_once if is_fused else self.run_by_run)(layer, query, key, value)

    def run_by_run(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys, values = (x.split(self.lengths, dim=2) for x in (query, key, value))
        outputs = []
        for run, path in enumerate(self.paths):
            seen = (x[run] if len(path) == 1 else torch.cat([x[part] for part in path], dim=2) for x in (keys, values))
            outputs.append(causal_attention(layer, queries[run], *seen).transpose(1, 2))
        return torch.cat(outputs, dim=1)

    def at_once(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))  # [tokens, heads, size]
        if self._seen_rows is not None:
            key, value = key[self._seen_rows], value[self._seen_rows]
        return flash_attention(query, key, value, self._spans, layer.scale, layer.window, layer.sinks_N).unsqueeze(0)

    @cached_property
    def _spans(self) -> Spans:
        return Spans.of(self.lengths, [sum(self.lengths[run] for run in path) for path in self.paths], self.device)

    @cached_property
    def _seen_rows(self) -> Tensor | None:
        """The rows of every path, end to end. None if that is all the rows as they stand."""
        if all(len(path) == 1 for path in self.paths):
            return None
        starts = [0, *accumulate(self.lengths)]
        rows = [torch.arange(starts[run], starts[run + 1]) for path in self.paths for run in path]
        return torch.cat(rows).to(self.device, non_blocking=True)


@cache
def _flash_agrees(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    pattern = PathAttention([9, 1, 14, 6], [[0], [0, 1], [0, 2], [3]], device)
    sinks_N = torch.linspace(-1, 3, 4, device=device)
    layers = [AttentionLayer(0, 0.1, window, sinks) for window, sinks in ((None, None), (4, sinks_N))]

    def run(attend: Callable[..., Tensor], dtype: torch.dtype, draw: Callable[..., Tensor]) -> Tensor:
        inputs = [draw(1, heads, sum(pattern.lengths), head_size).to(dtype) for heads in (4, 2, 2)]
        return torch.cat([attend(layer, *inputs) for layer in layers])

    return stands_in(
        lambda draw: run(pattern.at_once, dtype, draw),
        lambda draw: run(pattern.run_by_run, torch.float32, draw),
        device,
        tolerance=2e-2,  # bf16 against fp32
    )
