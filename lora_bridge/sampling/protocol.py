"""The requests that a sampler takes and the completions that it returns, in this process or on a server."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lora_bridge.data.sample import Sample


class NextTurn(NamedTuple):
    """Continues an episode: the tokens to append, which are not sampled, and how many to sample after them at most."""

    token_ids: NDArray[np.int64]
    max_new_tokens: int


# Takes the index of a seed and the turn that has just been sampled for it. None, now or later, ends the episode.
OnTurn = Callable[[int, "Completion"], Future[NextTurn | None] | None]


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt that gets one completion for each seed.

    A sampler in this process calls `on_tokens` with all of a completion's tokens so far, as that completion grows.
    Every sampler calls `on_turn`, on the rank that samples, as soon as a turn ends. Of an episode that has several
    turns, the sampler returns the last.
    """

    token_ids: NDArray[np.integer]
    seeds: Sequence[int]
    on_tokens: Callable[[Sequence[int]], None] | None = None
    on_turn: OnTurn | None = None


@dataclass(frozen=True)
class Decoding:
    """How to draw tokens and when to stop. Temperature 0 takes the likeliest token.

    There is no top-k or top-p, since the samples would then not come from the policy that trains.
    """

    max_new_tokens: int
    stop_token_ids: frozenset[int]
    temperature: float = 1.0
    record_routes: bool = False
    # Where episodes can have several turns: the most tokens after the prompt, appended ones included.
    max_episode_tokens: int | None = None
    # A sampler in this process calls it between decode steps. By raising, it ends the rollout.
    between_steps: Callable[[], None] | None = None

    @property
    def most_tokens(self) -> int:
        return self.max_episode_tokens or self.max_new_tokens


@dataclass(frozen=True, eq=False)
class Completion:
    """The tokens sampled after one prompt, with their log-probabilities at the sampling temperature.

    `token_ids` end with the stop token unless `truncated`.
    `routes` is [tokens, routers, top-k]: the experts of all tokens from the prompt's first on, less the last.
    """

    token_ids: NDArray[np.int64]
    logprobs: NDArray[np.float32]
    truncated: bool
    routes: NDArray[np.int16] | None = None

    @property
    def answer_ids(self) -> NDArray[np.int64]:
        """The sampled tokens without the stop token."""
        return self.token_ids if self.truncated else self.token_ids[:-1]


SampleFunction = Callable[[Sequence[Request], Decoding], list[list[Completion]]]


class Sampler(Protocol):
    """Samples from a model in this process, with whichever adapters are active during the call."""

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]: ...


def as_sample(prompt_ids: NDArray[np.integer], completion: Completion) -> Sample:
    """Joins a prompt and its completion into a sample in which exactly the sampled tokens are supervised."""
    token_ids = np.concatenate([prompt_ids, completion.token_ids])
    return Sample(token_ids, np.arange(len(token_ids)) >= len(prompt_ids), completion.routes)
