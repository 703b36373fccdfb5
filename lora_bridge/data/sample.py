"""Defines `Sample`, the tokenised sequence that an engine scores or trains on."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Sample:
    """Holds one tokenised sequence. `supervised[i]` says that the loss covers token i, so `supervised[0]` is False.

    `routes`, for routing replay, is [tokens - 1, routers, top-k]: the experts that each input token must go to. Either
    all samples of a call have it, or none.
    """

    token_ids: NDArray[np.integer]
    supervised: NDArray[np.bool_]
    routes: NDArray[np.int16] | None = None

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def num_supervised(self) -> int:
        return int(self.supervised.sum())


def num_shared_tokens(*sequences: NDArray[np.integer] | list[int]) -> int:
    """Returns the length of the start that all the sequences have in common."""
    shortest = min(map(len, sequences))
    starts = np.stack([sequence[:shortest] for sequence in sequences])
    return int(np.cumprod((starts == starts[0]).all(0)).sum())
