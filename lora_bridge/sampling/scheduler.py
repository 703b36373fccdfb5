"""Continuous batching: which sequences decode next, and which wait for a slot or for cache.

Sequences are served in order. When pages run out, the youngest gives its own back and is recomputed later from its
tokens, so the oldest always gets on. Between two turns a sequence keeps its slot and its pages. Nothing here touches
the device.
"""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lora_bridge.sampling.cache import Allocation, PagedCache
from lora_bridge.sampling.sequence import Sequence

# A sequence takes its reply after this many decode steps, or when no other can run. Taking it as soon as it is there
# would make the batches, and so their rounding, depend on how fast the tools happen to be.
_STEPS_TO_WAIT = 256
# A reply up to this long is fed through decode steps, onto the cached keys. For a longer one a new prefill is quicker.
_MOST_FORCED_TOKENS = 256


@dataclass(frozen=True)
class Prefill:
    """A context to compute once, into the pages that all of `sequences` share, and into each one's recurrent state."""

    token_ids: NDArray[np.int64]
    sequences: list[Sequence]
    allocation: Allocation
    states: list[int]


class Scheduler:
    """Runs up to `num_slots` sequences at once, with pages reserved for `num_steps` tokens ahead.

    A sequence that grows past `rope_threshold` is recomputed, since all its keys then get other frequencies.
    """

    def __init__(
        self,
        sequences: Iterable[Sequence],
        cache: PagedCache,
        num_slots: int,
        num_steps: int,
        rope_threshold: int | None = None,
    ) -> None:
        self._rope_threshold = rope_threshold or math.inf
        self._cache, self._num_slots, self._num_steps = cache, num_slots, num_steps
        self._waiting = deque(sequences)
        # These hold pages. The first `num_slots` decode, and the rest of their group waits with its prompt cached.
        self._resident: list[Sequence] = []

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._resident)

    def admit(self) -> list[Prefill]:
        """Gives free slots to waiting sequences as far as the cache allows, and returns what must be computed."""
        prefills: list[Prefill] = []
        if not self._waiting:
            return prefills
        self.next_batch()  # those that are running take their pages first
        while self._waiting and (num_free := self._num_slots - len(self._resident)) > 0:
            self._waiting[0].append_forced()
            group = self._next_group()
            if not (group := group[: self._cache.num_with_state(len(group))]):
                break
            token_ids = group[0].context()
            num_running = min(len(group), num_free)
            if self._resident and not self._cache.has_room(len(token_ids), num_running, self._num_steps):
                break
            allocations = self._cache.allocate(len(token_ids), len(group))
            for sequence, allocation in zip(group, allocations, strict=True):
                sequence.allocation = allocation
                sequence.prefilled_length = sequence.length
                self._resident.append(self._waiting.popleft())
            prefills.append(Prefill(token_ids, group, allocations[0], [each.state for each in allocations]))
            if not all(map(self._reserve, group[:num_running])):
                break
        return prefills

    def next_batch(self) -> list[Sequence]:
        """Returns the sequences to decode, each with pages for its next steps. The youngest make room if need be."""
        index = 0
        while index < min(self._num_slots, len(self._resident)):
            if self._resident[index].reply or self._reserve(self._resident[index]):
                index += 1
            elif self._resident[-1].reply:  # Its episode may be over.
                self._resident[-1].take_reply()
                self._free()
                index = 0
            else:
                assert len(self._resident) > 1, "the cache holds any one sequence"
                self._release(self._resident[-1])
                self._waiting.appendleft(self._resident.pop())
        return [sequence for sequence in self._resident[:index] if not sequence.reply]

    def retire(self, num_steps: int = 0) -> None:
        """Ends the turns that have finished in the last `num_steps` decode steps, and starts those that are due."""
        for sequence in self._resident:
            sequence.steps_waited += num_steps
            sequence.end_turn()
        self._free()
        is_idle = all(sequence.reply for sequence in self._resident[: self._num_slots])
        for sequence in self._resident:
            if is_idle or sequence.steps_waited >= _STEPS_TO_WAIT:
                sequence.take_reply()
        self._free()

    def _free(self) -> None:
        """Frees the slots and pages of the sequences that are over, or must be recomputed."""
        for sequence in reversed(self._resident):
            num_forced = len(sequence.forced_ids)
            passes_threshold = sequence.prefilled_length <= self._rope_threshold < sequence.length + num_forced
            if sequence.is_over:
                self._release(sequence)
            elif not sequence.reply and (passes_threshold or num_forced > _MOST_FORCED_TOKENS):
                self._release(sequence)
                self._waiting.appendleft(sequence)
        self._resident = [sequence for sequence in self._resident if sequence.allocation is not None]

    def _next_group(self) -> list[Sequence]:
        """The first waiting sequence, and those right after it whose context is the same prompt."""
        first, group = self._waiting[0], []
        for sequence in self._waiting:
            if (
                sequence.request is not first.request
                or sequence.length != first.length
                or len(sequence.token_ids) > 1
                or sequence.forced_ids
            ):
                break
            group.append(sequence)
        return group or [first]

    def _reserve(self, sequence: Sequence) -> bool:
        assert sequence.allocation is not None
        return self._cache.reserve(sequence.allocation, min(self._num_steps, sequence.num_left))

    def _release(self, sequence: Sequence) -> None:
        assert sequence.allocation is not None
        self._cache.release(sequence.allocation)
        sequence.allocation = None
        vars(sequence).pop("draws", None)  # as long as the limit, and made again if they are needed
