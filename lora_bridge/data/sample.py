"""The unit that data hands to an engine."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Sample:
    """One tokenised sequence. `supervised[i]` says that token i is predicted, so `supervised[0]` is False.

    `routes` is [tokens - 1, routers, top-k]: the experts that each input token must go to. Either all samples of a call
    have it, or none.
    """

    token_ids: NDArray[np.integer]
    supervised: NDArray[np.bool_]
    routes: NDArray[np.int16] | None = None

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def num_supervised(self) -> int:
        return int(self.supervised.sum())
