"""Packs a micro-batch into one row of tokens, with no padding and no attention across samples."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lora_bridge.data.sample import Sample
from lora_bridge.models.huggingface.paths import TreeAttention
from lora_bridge.models.huggingface.recurrence import TreeRecurrence


@dataclass(frozen=True)
class Pack:
    """Segments of tokens, end to end. Samples with the same prompt share their segments for as long as they agree.

    Shapes: T packed tokens, S supervised tokens; Y routers; K experts per token.
    """

    token_ids_T: Tensor
    positions_T: Tensor
    attention: TreeAttention
    recurrence: TreeRecurrence
    predicting_rows_S: Tensor
    targets_S: Tensor
    rope_lengths_T: np.ndarray
    routes_TYK: Tensor | None = None


@dataclass(frozen=True)
class _Segment:
    """The tokens at `span`, which all the samples in `members` share. `path` lists its ancestors and itself."""

    members: list[int]
    span: slice
    path: list[int]


def pack_samples(
    samples: Sequence[Sample], device: torch.device, rope_length: Callable[[int], int] = lambda length: 1
) -> Pack:
    """Packs `samples` into one row, with only the tokens that a supervised token depends on.

    With no samples, the row is one dummy token that predicts nothing. `rope_length` maps a sample's length to the one
    that its rotary embedding goes by. Samples that differ in it share no tokens.
    """
    samples = [sample for sample in samples if sample.supervised.any()]
    rope_lengths = [rope_length(len(sample)) for sample in samples]
    segments = list(_segments(samples, rope_lengths))
    rows: list[list[np.ndarray]] = [[] for _ in samples]  # where each sample's inputs are in the pack
    positions = [np.arange(segment.span.start, segment.span.stop) for segment in segments]
    num_tokens = 0
    for segment, segment_positions in zip(segments, positions, strict=True):
        for member in segment.members:
            rows[member].append(num_tokens + np.arange(len(segment_positions)))
        num_tokens += len(segment_positions)
    sources = [(samples[segment.members[0]], segment.span) for segment in segments]
    routes = [sample.routes[span] for sample, span in sources if sample.routes is not None]
    predicting = [np.flatnonzero(sample.supervised) - 1 for sample in samples]

    def joined(arrays: list[np.ndarray], empty_length: int = 0) -> Tensor:
        values = np.concatenate(arrays or [np.zeros(empty_length)]).astype(np.int64)
        return torch.from_numpy(values).to(device, non_blocking=True)

    lengths = [len(segment_positions) for segment_positions in positions] or [1]
    paths = [segment.path for segment in segments] or [[0]]
    return Pack(
        token_ids_T=joined([sample.token_ids[span] for sample, span in sources], empty_length=1),
        positions_T=joined(positions, empty_length=1),
        attention=TreeAttention(lengths, paths, device),
        recurrence=TreeRecurrence(lengths, paths, device),
        predicting_rows_S=joined([np.concatenate(own)[at] for own, at in zip(rows, predicting, strict=True)]),
        targets_S=joined([sample.token_ids[sample.supervised] for sample in samples]),
        rope_lengths_T=np.repeat([rope_lengths[segment.members[0]] for segment in segments] or [1], lengths),
        routes_TYK=torch.from_numpy(np.concatenate(routes)).to(device) if routes else None,
    )


def _segments(samples: Sequence[Sample], rope_lengths: Sequence[int]) -> Iterator[_Segment]:
    """Yields a prefix tree for each prompt, which branches where its samples differ. Parents come before children."""
    inputs = [_inputs(sample) for sample in samples]

    def token_at(position: int, member: int) -> bytes:
        return inputs[member][position].tobytes()

    def prompt_of(member: int) -> Hashable:
        return rope_lengths[member], inputs[member][: samples[member].supervised.argmax()].tobytes()

    same_prompt = _grouped(range(len(samples)), prompt_of)
    waiting: list[tuple[list[int], int, list[int]]] = [(members, 0, []) for members in reversed(same_prompt)]
    num_segments = 0
    while waiting:
        members, start, path = waiting.pop()
        shortest = min(len(inputs[member]) for member in members)
        rests = np.stack([inputs[member][start:shortest] for member in members])
        end = start + int(np.cumprod((rests == rests[0]).all(axis=(0, 2))).sum())
        path = [*path, num_segments]
        num_segments += 1
        yield _Segment(members, slice(start, end), path)
        longer = (member for member in members if len(inputs[member]) > end)
        waiting += [(branch, end, path) for branch in _grouped(longer, partial(token_at, end))]


def _inputs(sample: Sample) -> np.ndarray:
    """Returns a row for each token that a prediction depends on: its id, then its routes."""
    end = np.flatnonzero(sample.supervised)[-1]
    routes = [] if sample.routes is None else [sample.routes[:end].reshape(end, -1)]
    return np.concatenate([sample.token_ids[:end, None], *routes], axis=1, dtype=np.int32)


def _grouped(members: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for member in members:
        groups[key(member)].append(member)
    return list(groups.values())
