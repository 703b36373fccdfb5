"""The paged KV cache: its memory, and the bookkeeping of which sequence holds which page.

Layers with the same window share a pool, in which a page number means that page of each of them. Pages are counted by
reference, so the completions of a group share their prompt's. A prompt is placed so that it ends where a page does:
no completion ever writes to a shared page, and nothing is copied.

A recurrent layer has one state for each sequence, which every token rewrites. So each sequence has a slot of its own in
those layers, and gets a copy of its prompt's state.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lora_bridge.models.huggingface.attention import AttentionLayer
from lora_bridge.models.huggingface.recurrence import LayerStates
from lora_bridge.ops.paged import LayerCache

PAGE_SIZE = 16
# No sequence gets this page. The rows that only pad a batch write to it.
SCRATCH_PAGE = 0
# The same, among the slots of recurrent state.
SCRATCH_STATE = 0

# A pool is named by its layers' window. None is full attention.
Window = int | None


@dataclass(frozen=True)
class CachedLayer:
    """Describes what one attention layer caches for a token: a key and a value, each [heads, size].

    A layer that reuses the keys and values of an earlier one names it in `shares_with`, and takes no memory.
    """

    attention: AttentionLayer
    key_shape: torch.Size
    value_shape: torch.Size
    dtype: torch.dtype
    shares_with: int | None = None

    @property
    def page_bytes(self) -> int:
        if self.shares_with is not None:
            return 0
        return PAGE_SIZE * (self.key_shape.numel() + self.value_shape.numel()) * self.dtype.itemsize


@dataclass(frozen=True)
class RecurrentLayer:
    """Describes what one recurrent layer caches for a sequence: its convolution's last inputs, and its fp32 state."""

    index: int
    inputs_shape: tuple[int, ...]
    state_shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def slot_bytes(self) -> int:
        return math.prod(self.inputs_shape) * self.dtype.itemsize + math.prod(self.state_shape) * 4

    def allocate(self, num_slots: int, device: torch.device) -> LayerStates:
        return LayerStates(
            torch.zeros(num_slots, *self.inputs_shape, dtype=self.dtype, device=device),
            torch.zeros(num_slots, *self.state_shape, dtype=torch.float32, device=device),
        )


@dataclass(eq=False)
class Allocation:
    """Holds one sequence's page tables, one for each pool. Its cached tokens are numbered `first` to `end`.

    The numbering is that of ops/paged.py. `held` is the range of each table's entries whose pages it still has. Earlier
    pages have left the sliding window. `state` is its slot in the recurrent layers.
    """

    first: int
    end: int
    tables: dict[Window, NDArray[np.int32]]
    held: dict[Window, range]
    state: int = SCRATCH_STATE

    def pages(self, window: Window) -> NDArray[np.int32]:
        return self.tables[window][self.held[window].start : self.held[window].stop]


class _Pool:
    def __init__(self, num_pages: int) -> None:
        # A stack, so that recently used pages come first and a CPU never touches memory that it does not need.
        self.free = list(range(num_pages, SCRATCH_PAGE, -1))
        self.references = [0] * (num_pages + 1)

    def take(self, count: int) -> list[int]:
        pages = [self.free.pop() for _ in range(count)]
        self.share(pages)
        return pages

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self.references[page] += 1

    def give_back(self, pages: Sequence[int]) -> None:
        for page in pages:
            self.references[page] -= 1
            if not self.references[page]:
                self.free.append(page)


class PagedCache:
    """Holds the KV cache, for sequences of up to `longest` tokens.

    Layers with the same sliding window, or with none, share a pool of `num_pages[window]` pages. The `recurrent`
    layers hold the states of `num_states` sequences.
    """

    def __init__(
        self,
        layers: Sequence[CachedLayer],
        num_pages: Mapping[Window, int],
        longest: int,
        device: torch.device,
        recurrent: Sequence[RecurrentLayer] = (),
        num_states: int = 0,
    ) -> None:
        self.longest = longest
        self.table_width = _pages_for(longest) + 1
        self.pools = {window: _Pool(count) for window, count in num_pages.items()}
        self.states = {layer.index: layer.allocate(num_states + 1, device) for layer in recurrent}
        self._free_states = list(range(num_states, SCRATCH_STATE, -1))
        self.layers: dict[int, LayerCache] = {}
        for layer in layers:
            if layer.shares_with is not None:
                self.layers[layer.attention.index] = self.layers[layer.shares_with]
                continue
            num_slots = (num_pages[layer.attention.window] + 1) * PAGE_SIZE
            shapes = (layer.key_shape, layer.value_shape)
            tensors = (torch.empty(num_slots, *shape, dtype=layer.dtype, device=device) for shape in shapes)
            self.layers[layer.attention.index] = LayerCache(*tensors)

    def num_with_state(self, num_sequences: int) -> int:
        """Returns how many of these sequences could have a recurrent state now. If the model has none, that is all."""
        return min(num_sequences, len(self._free_states)) if self.states else num_sequences

    def has_room(self, num_tokens: int, num_sequences: int, num_steps: int) -> bool:
        """Whether a context fits, with the next `num_steps` tokens of the sequences that will continue it."""
        end = _pages_for(num_tokens) * PAGE_SIZE
        own = num_sequences * _pages_for(num_steps)
        return all(len(_needed(window, end, 0)) + own <= len(pool.free) for window, pool in self.pools.items())

    def allocate(self, num_tokens: int, num_sequences: int) -> list[Allocation]:
        """Takes the pages of one context, and returns an allocation for each of the sequences that share it."""
        end = _pages_for(num_tokens) * PAGE_SIZE
        held = {window: _needed(window, end, 0) for window in self.pools}
        tables = {window: np.full(self.table_width, SCRATCH_PAGE, np.int32) for window in self.pools}
        for window, pool in self.pools.items():
            pages = pool.take(len(held[window]))
            tables[window][held[window].start : held[window].stop] = pages
            pool.share(pages * (num_sequences - 1))
        states = [self._free_states.pop() if self.states else SCRATCH_STATE for _ in range(num_sequences)]
        return [
            Allocation(end - num_tokens, end, {key: table.copy() for key, table in tables.items()}, dict(held), state)
            for state in states
        ]

    def reserve(self, allocation: Allocation, num_steps: int) -> bool:
        """Frees the pages that have left the window, and takes those for `num_steps` more tokens.

        Returns False if a pool has too few free pages.
        """
        for window, pool in self.pools.items():
            held, needed = allocation.held[window], _needed(window, allocation.end, num_steps)
            if held == needed:
                continue
            table = allocation.tables[window]
            pool.give_back(table[held.start : needed.start].tolist())
            allocation.held[window] = range(needed.start, held.stop)
            if (missing := needed.stop - held.stop) > len(pool.free):
                return False
            if missing > 0:
                table[held.stop : needed.stop] = pool.take(missing)
                allocation.held[window] = needed
        return True

    def release(self, allocation: Allocation) -> None:
        for window, pool in self.pools.items():
            pool.give_back(allocation.pages(window).tolist())
        if self.states:
            self._free_states.append(allocation.state)


@dataclass(frozen=True)
class Demand:
    """What a rollout asks of the cache. At most `num_slots` sequences decode at once, `num_steps` tokens at a time.

    `most_resident` also counts the sequences that wait for a slot with their prompt already cached.
    """

    prompt_lengths: Sequence[int]
    num_slots: int
    max_new_tokens: int
    num_steps: int
    most_resident: int = 1

    @property
    def longest(self) -> int:
        return max(self.prompt_lengths) + self.max_new_tokens

    def least_pages(self, window: Window) -> int:
        """Returns the pages that the longest sequence needs on its own. With fewer it could never finish."""
        return self._pages_of(self.longest, window) + 1

    def most_pages(self, window: Window) -> int:
        """Returns the pages that a full batch needs if every sequence runs to `max_new_tokens`."""
        prompts = sorted(self.prompt_lengths)[-self.num_slots - 1 :]
        shared = sum(self._pages_of(length, window) for length in prompts)
        return max(self.least_pages(window), shared + self.num_slots * self._pages_of(self.max_new_tokens, window))

    def _pages_of(self, num_tokens: int, window: Window) -> int:
        if window is None:
            return _pages_for(num_tokens)
        return min(_pages_for(num_tokens), _pages_for(window + self.num_steps) + 1)


class CacheSize(NamedTuple):
    """Holds the pages of each window's pool, the slots of recurrent state, and the memory that they all take."""

    pages: dict[Window, int]
    num_states: int
    num_bytes: int


def plan_cache(
    layers: Sequence[CachedLayer], recurrent: Sequence[RecurrentLayer], demand: Demand, budget_bytes: float
) -> CacheSize:
    """Shares a memory budget out. If it is too small, states and pages get the same fraction of what they could use."""

    def size(pages: dict[Window, int], num_states: int) -> CacheSize:
        page_bytes = sum(pages[layer.attention.window] * layer.page_bytes for layer in layers)
        return CacheSize(pages, num_states, page_bytes + num_states * slot_bytes)

    slot_bytes = sum(layer.slot_bytes for layer in recurrent)
    most = size(
        {layer.attention.window: demand.most_pages(layer.attention.window) for layer in layers}, demand.most_resident
    )
    num_states = max(1, int(most.num_states * min(1, budget_bytes / most.num_bytes))) if recurrent else 0
    return size(plan_pages(layers, demand, budget_bytes - num_states * slot_bytes), num_states)


def plan_pages(layers: Sequence[CachedLayer], demand: Demand, budget_bytes: float) -> dict[Window, int]:
    """Returns the number of pages for each window's pool, given a memory budget.

    Each pool gets at least what the longest sequence needs, even over budget, and no more than it could use.
    """
    page_bytes: dict[Window, int] = {}
    for layer in layers:
        page_bytes[layer.attention.window] = page_bytes.get(layer.attention.window, 0) + layer.page_bytes
    pages = {window: demand.least_pages(window) for window in page_bytes}
    spare_bytes = max(0, budget_bytes - sum(pages[window] * size for window, size in page_bytes.items()))
    wanted = {window: demand.most_pages(window) - pages[window] for window in page_bytes}
    # Equal shares, the most modest pool first, so that what it leaves goes to the others.
    for done, window in enumerate(sorted(wanted, key=lambda window: wanted[window] * page_bytes[window])):
        more = int(min(wanted[window], spare_bytes / (len(wanted) - done) // page_bytes[window]))
        pages[window] += more
        spare_bytes -= more * page_bytes[window]
    return pages


def _pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


def _needed(window: Window, end: int, num_steps: int) -> range:
    """Returns the page table entries that the next token reads, and that the next `num_steps` tokens write."""
    oldest = 0 if window is None else max(0, end + 1 - window)
    return range(oldest // PAGE_SIZE, _pages_for(end + num_steps))
