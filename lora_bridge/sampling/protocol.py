"""What training asks of a sampler. Every rank makes the same calls and gets the same result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lora_bridge.adapters.weights import AdapterWeights


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt that gets one completion for each seed."""

    token_ids: NDArray[np.integer]
    seeds: Sequence[int]


@dataclass(frozen=True)
class Decoding:
    """Temperature 0 takes the likeliest token. There is no top-k or top-p: it would not be the policy that trains."""

    max_new_tokens: int
    stop_token_ids: frozenset[int]
    temperature: float = 1.0
    record_routes: bool = False


@dataclass(frozen=True, eq=False)
class Completion:
    """`token_ids` end with the stop token unless `truncated`. `logprobs` are at the sampling temperature.

    `routes` is [tokens, routers, top-k]: the experts of the prompt's and the completion's tokens, less the last.
    """

    token_ids: NDArray[np.int64]
    logprobs: NDArray[np.float32]
    truncated: bool
    routes: NDArray[np.int16] | None = None


class Sampler(Protocol):
    def update(self, weights: Callable[[], AdapterWeights]) -> None:
        """The adapter has changed. A sampler that keeps a copy of it calls `weights`, on every rank."""

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]: ...

    def close(self) -> None: ...
