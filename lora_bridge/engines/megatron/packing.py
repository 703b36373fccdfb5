"""Packs a micro-batch in Megatron's THD form, and cuts it for context parallelism.

Shapes: T this rank's tokens; S supervised tokens of the whole micro-batch; L those among this rank's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lora_bridge.data.sample import Sample


@dataclass(frozen=True)
class PackedBatch:
    """One rank's part of a packed micro-batch, and the rows of it that predict a supervised token."""

    token_ids_T: Tensor
    positions_T: Tensor
    boundaries: Tensor  # where each whole sequence starts, and the last one's end
    longest: int
    predicting_rows_L: Tensor
    targets_L: Tensor
    slots_L: Tensor  # each one's place among the S
    num_supervised: int


def pack_batch(samples: Sequence[Sample], *, cp_rank: int, cp: int, multiple: int, device: torch.device) -> PackedBatch:
    """Returns this CP rank's tokens, padded to a multiple of `multiple`. With no samples, they are all padding.

    Padding lengthens the sequences themselves: it follows their last token, so causal attention never sees it.
    """
    unit = 2 * cp if cp > 1 else 1
    lengths = [-(-len(sample) // unit) * unit for sample in samples] or [unit]
    lengths[-1] += -sum(lengths) % (unit * multiple)
    starts = np.cumsum([0, *lengths])
    token_ids = np.zeros(starts[-1], np.int64)
    targets = np.full(starts[-1], -1, np.int64)
    for start, sample in zip(starts, samples, strict=False):
        token_ids[start : start + len(sample)] = sample.token_ids
        supervised = np.flatnonzero(sample.supervised)
        targets[start + supervised - 1] = sample.token_ids[supervised]

    positions = [_zigzag(length, cp_rank, cp) for length in lengths]
    mine = np.concatenate([start + own for start, own in zip(starts, positions, strict=False)])
    rows = np.flatnonzero(targets[mine] >= 0)
    slots = np.cumsum(targets >= 0) - 1

    def tensor(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(device, non_blocking=True)

    return PackedBatch(
        token_ids_T=tensor(token_ids[mine]),
        positions_T=tensor(np.concatenate(positions)),
        boundaries=tensor(starts.astype(np.int32)),
        longest=int(max(lengths)),
        predicting_rows_L=tensor(rows),
        targets_L=tensor(targets[mine][rows]),
        slots_L=tensor(slots[mine][rows]),
        num_supervised=int(slots[-1]) + 1,
    )


def _zigzag(length: int, cp_rank: int, cp: int) -> np.ndarray:
    """Returns a CP rank's positions: an early and a late piece, which evens out the cost of causal attention."""
    if cp == 1:
        return np.arange(length)
    pieces = np.arange(length).reshape(2 * cp, -1)
    return np.concatenate([pieces[cp_rank], pieces[-1 - cp_rank]])
