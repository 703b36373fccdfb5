"""Prefill: computing whole contexts into the cache, and drawing the first token of each new sequence.

Shapes: T packed tokens; C contexts; B sequences; H hidden; Y routers; K experts per token.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from lora_bridge.data.sample import num_shared_tokens
from lora_bridge.models.huggingface.attention import AttentionLayer
from lora_bridge.models.huggingface.paths import TreeAttention
from lora_bridge.models.huggingface.recurrence import TreeRecurrence
from lora_bridge.ops.recurrent import ScanInputs
from lora_bridge.sampling.cache import PAGE_SIZE, PagedCache, Window
from lora_bridge.sampling.draw import draw_tokens
from lora_bridge.sampling.policy import Policy
from lora_bridge.sampling.scheduler import Prefill

# Tokens per forward pass, which bounds the activations. A longer context is a pass of its own.
PREFILL_TOKENS = 8192
# Sequences per draw, which bounds the logits.
_DRAWN_AT_ONCE = 256


def run_prefills(policy: Policy, cache: PagedCache, prefills: list[Prefill]) -> None:
    """Fills the contexts' pages. A sequence with no token yet gets its first, and its prompt's routes."""
    for batch in _batches(prefills):
        hidden_CH, routes = _compute(policy, cache, batch)
        new = [(index, s) for index, prefill in enumerate(batch) for s in prefill.sequences if not s.token_ids]
        for start in range(0, len(new), _DRAWN_AT_ONCE):
            contexts, sequences = zip(*new[start : start + _DRAWN_AT_ONCE], strict=True)
            logits_BV = policy.logits(hidden_CH[_upload(np.array(contexts), policy)])
            draws_B = _upload(np.array([sequence.draws[0] for sequence in sequences]), policy)
            tokens_B, logprobs_B = draw_tokens(logits_BV, draws_B, sequences[0].decoding.temperature)
            results = torch.stack([tokens_B.double(), logprobs_B.double()], dim=1).cpu().tolist()
            for sequence, (token, logprob) in zip(sequences, results, strict=True):
                sequence.token_ids.append(int(token))
                sequence.logprobs.append(logprob)
        for prefill, own in zip(batch, routes, strict=False):
            for sequence in prefill.sequences:  # One that is recomputed lacks only the routes of a reply.
                sequence.routes.append(own[sum(map(len, sequence.routes)) :])


def _compute(policy: Policy, cache: PagedCache, batch: list[Prefill]) -> tuple[Tensor, list[np.ndarray]]:
    """Runs the contexts as one packed row. Returns each one's last hidden state, and any recorded routes."""
    contexts = [prefill.token_ids for prefill in batch]
    rope_lengths = [policy.rope.effective_length(prefill.sequences[0].length) for prefill in batch]
    num_common = _common_start(contexts) if len(set(rope_lengths)) == 1 else 0
    segments = [np.arange(num_common, len(context)) for context in contexts]
    token_ids = np.concatenate([contexts[0][:num_common], *(context[num_common:] for context in contexts)])
    positions = np.concatenate([np.arange(num_common), *segments])
    lengths = [len(segment) for segment in segments]
    ends = num_common + np.cumsum(lengths)
    # Where each context's tokens are in the packed row.
    rows = [np.r_[:num_common, end - length : end] for end, length in zip(ends, lengths, strict=True)]
    if num_common:
        shape = [num_common, *lengths], [[0], *([0, 1 + i] for i in range(len(batch)))]
    else:
        shape = lengths, [[i] for i in range(len(batch))]
    tree = TreeAttention(*shape, policy.device)
    recurrence = _StoringRecurrence(TreeRecurrence(*shape, policy.device), cache, batch)
    writes = {window: _upload(_rows_and_slots(batch, rows, window), policy) for window in cache.pools}

    def attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        kept_rows, slots = writes[layer.window]
        for stored, new in zip(cache.layers[layer.index], (key, value), strict=True):
            stored.index_copy_(0, slots, new[0].transpose(0, 1)[kept_rows])
        return tree(layer, query, *policy.latent.expand(layer, key, value))

    with policy.rope.using(np.repeat([rope_lengths[0], *rope_lengths], [num_common, *lengths])):
        hidden_TH, routes_TYK = policy.forward(
            _upload(token_ids, policy), _upload(positions, policy), attend, recurrence
        )
    last_CH = hidden_TH[_upload(ends - 1, policy)]
    if routes_TYK is None:
        return last_CH, []
    routes = routes_TYK.to(torch.int16).cpu().numpy()
    return last_CH, [routes[own] for own in rows]


class _StoringRecurrence:
    """Runs `tree`, whose last segments end the contexts, and copies each one's state to all its sequences' slots."""

    def __init__(self, tree: TreeRecurrence, cache: PagedCache, batch: list[Prefill]) -> None:
        self._tree, self._states = tree, cache.states
        first = len(tree.lengths) - len(batch)
        pairs = [(first + index, slot) for index, prefill in enumerate(batch) for slot in prefill.states]
        self._segments_B, self._slots_B = torch.from_numpy(np.array(pairs).T.copy()).to(tree.device, non_blocking=True)

    def convolve(self, layer: int, conv: nn.Conv1d, x_TC: Tensor) -> Tensor:
        self._states[layer].inputs_SWC[self._slots_B] = self._tree.last_inputs(conv, x_TC)[self._segments_B]
        return self._tree.convolve(layer, conv, x_TC)

    def scan(self, layer: int, inputs: ScanInputs) -> Tensor:
        output, states = self._tree.scan_to_states(inputs)
        self._states[layer].states_SNKV[self._slots_B] = torch.stack(states)[self._segments_B]
        return output


def _rows_and_slots(batch: list[Prefill], rows: list[np.ndarray], window: Window) -> np.ndarray:
    """Returns [2, tokens]: the packed rows whose keys `window`'s pool stores, and the cache slot of each.

    Under a sliding window, a context's first tokens may have no pages, and are left out.
    """
    pairs = []
    for prefill, own_rows in zip(batch, rows, strict=True):
        allocation = prefill.allocation
        tokens = np.arange(max(allocation.first, allocation.held[window].start * PAGE_SIZE), allocation.end)
        slots = allocation.tables[window][tokens // PAGE_SIZE].astype(np.int64) * PAGE_SIZE + tokens % PAGE_SIZE
        pairs.append(np.stack([own_rows[tokens - allocation.first], slots]))
    return np.concatenate(pairs, axis=1)


def _common_start(contexts: list[np.ndarray]) -> int:
    """Counts the first tokens that all share, as with a system message. Each context keeps at least its last."""
    return num_shared_tokens(*(context[:-1] for context in contexts)) if len(contexts) > 1 else 0


def _batches(prefills: list[Prefill]) -> Iterator[list[Prefill]]:
    batch: list[Prefill] = []
    total = 0
    for prefill in prefills:
        if batch and total + len(prefill.token_ids) > PREFILL_TOKENS:
            yield batch
            batch, total = [], 0
        batch.append(prefill)
        total += len(prefill.token_ids)
    if batch:
        yield batch


def _upload(array: np.ndarray, policy: Policy) -> Tensor:
    return torch.from_numpy(array).to(policy.device, non_blocking=True)
