"""Chooses the rows of each step from the seed and the step alone, so a checkpoint need not store a data position."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray


def batch_indices(num_rows: int, batch_size: int, step: int, *, seed: int, shuffle: bool) -> list[int]:
    """Returns the row indices of `step` (from 1). Each epoch has its own order, and a batch may span two epochs."""
    if min(num_rows, batch_size, step) < 1:
        raise ValueError(f"{num_rows=}, {batch_size=} and {step=} must all be at least 1.")
    places = (divmod(position, num_rows) for position in range((step - 1) * batch_size, step * batch_size))
    return [int(permutation(num_rows, seed, epoch)[place]) if shuffle else place for epoch, place in places]


def mixed_batch(
    sizes: Sequence[int], quotas: Sequence[int], batch_size: int, step: int, *, seed: int, shuffle: bool
) -> list[tuple[int, int]]:
    """Returns the source and the row in it of each item of `step`, given each source's size and rows in an epoch.

    An epoch has a slot for each row of each quota, and the slots are shuffled as one file's rows are. A source fills
    its slots by going round its rows, on from where the last epoch stopped, so that all are used equally often.
    """
    starts = [0, *accumulate(quotas)]
    slots = batch_indices(starts[-1], batch_size, step, seed=seed, shuffle=shuffle)
    batch = []
    for position, slot in enumerate(slots, start=(step - 1) * batch_size):
        epoch = position // starts[-1]
        source = bisect_right(starts, slot) - 1
        row = (epoch * quotas[source] + slot - starts[source]) % sizes[source]
        if shuffle and quotas[source] % sizes[source]:  # A part of a sorted file would not be a fair sample of it.
            row = int(_source_orders(tuple(sizes), seed)[source][row])
        batch.append((source, row))
    return batch


@lru_cache(maxsize=2)
def permutation(num_rows: int, seed: int, epoch: int) -> NDArray[np.integer]:
    """Returns the shuffled order of the rows in one epoch."""
    return _shuffled(num_rows, [seed, epoch])


@lru_cache(maxsize=1)
def _source_orders(sizes: tuple[int, ...], seed: int) -> list[NDArray[np.integer]]:
    # The closing 1 keeps these streams apart from the epochs'.
    return [_shuffled(size, [seed, source, 1]) for source, size in enumerate(sizes)]


def _shuffled(count: int, entropy: list[int]) -> NDArray[np.integer]:
    # NumPy keeps RandomState's stream the same in every release; it does not promise that for Generator.
    return np.random.RandomState(np.random.SeedSequence(entropy).generate_state(4)).permutation(count)
