"""Chooses the rows of each step from the seed and the step alone, so a checkpoint need not store a data position."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def batch_indices(num_rows: int, batch_size: int, step: int, *, seed: int, shuffle: bool) -> list[int]:
    """Returns the row indices of `step` (from 1). Each epoch has its own order, and a batch may span two epochs."""
    if min(num_rows, batch_size, step) < 1:
        raise ValueError(f"{num_rows=}, {batch_size=} and {step=} must all be at least 1.")
    places = (divmod(position, num_rows) for position in range((step - 1) * batch_size, step * batch_size))
    return [int(permutation(num_rows, seed, epoch)[place]) if shuffle else place for epoch, place in places]


@lru_cache(maxsize=2)
def permutation(num_rows: int, seed: int, epoch: int) -> NDArray[np.integer]:
    """Returns the shuffled order of the rows in one epoch."""
    # NumPy keeps RandomState's stream the same in every release; it does not promise that for Generator.
    return np.random.RandomState(np.random.SeedSequence([seed, epoch]).generate_state(4)).permutation(num_rows)
