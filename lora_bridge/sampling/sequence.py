"""One episode while it is being sampled: its tokens, its turns, and its place in the cache."""

import math
from collections import abc
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lora_bridge.sampling.cache import Allocation
from lora_bridge.sampling.protocol import Completion, Decoding, NextTurn, Request


@dataclass(eq=False)
class Sequence:
    """Holds one unfinished episode. Its state is all on the host, so its pages can be freed and recomputed.

    `token_ids` are all those after the prompt, with a meaningless log-probability for each that was not sampled.
    """

    request: Request
    place: int  # the index of its seed in the request
    decoding: Decoding
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routes: list[NDArray[np.int16]] = field(default_factory=list)
    allocation: Allocation | None = None
    prefilled_length: int = 0  # its `length` when its keys were last computed afresh
    # Between two turns: the caller's answer to come, and how many decode steps the sequence has waited for it.
    reply: Future[NextTurn | None] | None = None
    steps_waited: int = 0
    is_over: bool = False
    _reply_ids: list[int] = field(default_factory=list)
    _turn_start: int = 0  # the index in `token_ids` of this turn's first sampled token
    _turn_limit: int | None = None

    @cached_property
    def draws(self) -> NDArray[np.float64]:
        """One uniform number for each token. They come from the seed alone, so no scheduling changes the tokens."""
        return np.random.RandomState(self.request.seeds[self.place]).random_sample(self.decoding.most_tokens)

    @property
    def length(self) -> int:
        return len(self.request.token_ids) + len(self.token_ids)

    @property
    def num_left(self) -> int:
        """The most tokens that this turn can still add, `forced_ids` included."""
        return self._turn_start + (self._turn_limit or self.decoding.max_new_tokens) - len(self.token_ids)

    @property
    def forced_ids(self) -> list[int]:
        """The tokens of a reply that must still join `token_ids` before the next is sampled."""
        count = self._turn_start - len(self.token_ids)
        return self._reply_ids[-count:] if count > 0 else []

    @property
    def is_finished(self) -> bool:
        """Whether the present turn has all its tokens."""
        if len(self.token_ids) <= self._turn_start:
            return False
        has_stopped = self.token_ids[-1] in self.decoding.stop_token_ids
        return has_stopped or not self.num_left or not math.isfinite(self.logprobs[-1])

    def context(self) -> NDArray[np.int64]:
        """The tokens whose keys must be cached. The last of `token_ids` is the next decode step's input."""
        return np.concatenate([self.request.token_ids, self.token_ids[:-1]]).astype(np.int64)

    def completion(self) -> Completion:
        """Returns the present turn."""
        return Completion(
            np.array(self.token_ids[self._turn_start :], np.int64),
            np.array(self.logprobs[self._turn_start :], np.float32),
            truncated=self.token_ids[-1] not in self.decoding.stop_token_ids,
            routes=np.concatenate(self.routes) if self.routes else None,
        )

    def end_turn(self) -> None:
        """Hands a finished turn to the caller, once, without waiting for the reply."""
        if self.is_finished and not (self.is_over or self.reply):
            self.reply = self.request.on_turn and self.request.on_turn(self.place, self.completion())
            self.steps_waited = 0
            self.is_over = self.reply is None

    def take_reply(self) -> None:
        """Waits for the reply, if one is due, and then starts the next turn or ends the episode."""
        if self.reply is None:
            return
        turn = self.reply.result()
        self.reply = None
        self.is_over = turn is None
        if turn is not None:
            self._reply_ids = turn.token_ids.tolist()
            self._turn_start = len(self.token_ids) + len(self._reply_ids)
            self._turn_limit = turn.max_new_tokens

    def append_forced(self) -> None:
        """Adds the rest of a reply at once, for a sequence whose whole context is about to be computed."""
        forced_ids = self.forced_ids
        self.token_ids += forced_ids
        self.logprobs += [0.0] * len(forced_ids)


def sequences_of(requests: abc.Sequence[Request], decoding: Decoding) -> list[list[Sequence]]:
    """Returns a new sequence for each seed of each request."""
    return [[Sequence(request, place, decoding) for place in range(len(request.seeds))] for request in requests]


def still_to_sample(sequences: list[Sequence]) -> list[Sequence]:
    """Settles every finished turn, and returns the sequences that go on, each ready to be computed afresh."""
    for sequence in sequences:
        sequence.end_turn()
    for sequence in sequences:
        sequence.take_reply()
        sequence.append_forced()
    return [sequence for sequence in sequences if not sequence.is_over]
