"""The decode runner: steps that read and write only fixed tensors, so that a CUDA graph can replay them.

The host uploads a batch, runs several steps without looking, and downloads all their results at once. A sequence that
stops on the way is marked on the device, and repeats its last step to no effect.

Shapes: S slots; B rows of a step; T steps between downloads; V vocabulary; Y routers; K experts per token.
"""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_bridge.adapters.self_check import WrongResultError
from lora_bridge.models.huggingface.decode_layers import PagedAttention
from lora_bridge.models.huggingface.recurrence import CachedRecurrence
from lora_bridge.ops.paged import PageTable
from lora_bridge.sampling.cache import PAGE_SIZE, SCRATCH_PAGE, SCRATCH_STATE, PagedCache
from lora_bridge.sampling.draw import draw_tokens
from lora_bridge.sampling.graphs import GraphCapture, Step
from lora_bridge.sampling.policy import Policy
from lora_bridge.sampling.protocol import Decoding
from lora_bridge.sampling.sequence import Sequence

# Graphs are captured for this many rows, then for twice as many, and so on up to the number of slots.
_SMALLEST_GRAPH = 8
_VERIFIED_STEPS = 3
# The columns of a step's record. It counts only if the sequence had tokens left. The log-probability is stored as bits.
_NUM_LEFT, _TOKEN, _LOGPROB, _ROUTES = range(4)


class DecodeRunner:
    """Decodes up to `num_slots` sequences, `num_steps` tokens at a time.

    It lasts for one rollout, as its cache does. A graph holds the addresses of the cache and of the adapters that were
    active, so each rollout captures its own, and sees which adapters are active then.
    """

    def __init__(
        self,
        policy: Policy,
        cache: PagedCache,
        decoding: Decoding,
        graphs: GraphCapture,
        num_slots: int,
        num_steps: int,
    ) -> None:
        self._policy, self._cache, self._decoding, self._graphs = policy, cache, decoding, graphs
        self._num_slots, self._num_steps = num_slots, num_steps
        self._replays: dict[int, Step] = {}
        zeros = partial(torch.zeros, device=policy.device)
        # For each slot: the input token, its sequence's first and end in the cache, how many tokens it may add, and
        # where its recurrent state is.
        self._state_5S = zeros(5, num_slots, dtype=torch.int64)
        self._tables = {window: zeros(num_slots, cache.table_width, dtype=torch.int32) for window in cache.pools}
        self._draws_TS = zeros(num_steps, num_slots, dtype=torch.float64)
        self._step_1 = zeros(1, dtype=torch.int64)
        stop_tokens = torch.tensor(sorted(decoding.stop_token_ids), dtype=torch.int64)
        self._stop_tokens = stop_tokens.to(policy.device, non_blocking=True)
        # The first step allocates this, since only the model knows how many routes a token has.
        self._records: Tensor | None = None

    def decode(self, batch: list[Sequence]) -> None:
        """Adds up to `num_steps` tokens to each sequence."""
        step = self._replay_for(batch) if self._graphs.enabled else None
        num_steps = min(self._num_steps, max(sequence.num_left for sequence in batch))
        if step is None:
            # With no graph to fit, the step gets exactly these rows, and looks no further than their keys go.
            step = partial(self._step, [sequence.length + num_steps - 1 for sequence in batch])
        rope = self._policy.rope
        with rope.using([rope.effective_length(sequence.length) for sequence in batch]):
            records = self._run(step, batch, num_steps)
        for sequence, own in zip(batch, records.swapaxes(0, 1), strict=True):
            own = own[own[:, _NUM_LEFT] != 0]
            sequence.token_ids += own[:, _TOKEN].tolist()
            sequence.logprobs += own[:, _LOGPROB].view(np.float32).tolist()
            if sequence.routes:
                sequence.routes.append(own[:, _ROUTES:].astype(np.int16).reshape(-1, *sequence.routes[0].shape[1:]))
            assert sequence.allocation is not None
            sequence.allocation.end += len(own)

    def _step(self, most_keys: list[int]) -> None:
        """Decodes one token for the first `len(most_keys)` slots, records it, and makes it the next step's input.

        `most_keys` is an upper bound on each slot's number of keys.
        """
        num_rows = len(most_keys)
        tokens_B, first_B, end_B, left_B, states_B = self._state_5S[:, :num_rows]
        pages = {window: table[:num_rows] for window, table in self._tables.items()}
        # Unlike a key, a state changes if a step is repeated. So a sequence that has stopped gets the scratch slot. The
        # keys that follow from that slot are wrong, and must not replace those that its next turn will need.
        if self._cache.states:
            has_stopped_B = left_B == 0
            states_B = states_B.masked_fill(has_stopped_B, SCRATCH_STATE)
            pages = {window: table.masked_fill(has_stopped_B[:, None], SCRATCH_PAGE) for window, table in pages.items()}
        tables = {
            window: PageTable(table, first_B, end_B, PAGE_SIZE, window, most_keys) for window, table in pages.items()
        }
        attention = self._policy.latent.absorbed(PagedAttention(self._cache.layers, tables))
        recurrence = CachedRecurrence(self._cache.states, states_B)
        hidden_BH, routes_BYK = self._policy.forward(tokens_B, end_B - first_B - 1, attention, recurrence)
        draws_B = self._draws_TS.index_select(0, self._step_1)[0, :num_rows]
        has_turns = self._decoding.max_episode_tokens is not None
        uniform_B = draws_B.clamp(min=0) if has_turns else draws_B
        drawn_B, logprobs_B = draw_tokens(self._policy.logits(hidden_BH), uniform_B, self._decoding.temperature)
        is_open_B = (drawn_B[:, None] != self._stop_tokens).all(1)
        if has_turns:  # A draw of -1 - t forces the token t, which ends no turn.
            drawn_B = torch.where(draws_B < 0, (-1 - draws_B).long(), drawn_B)
            is_open_B |= draws_B < 0

        columns = [x[:, None] for x in (left_B, drawn_B, logprobs_B.view(torch.int32).long())]
        record = torch.cat(columns if routes_BYK is None else [*columns, routes_BYK.flatten(1)], dim=1).int()
        if self._records is None:
            self._records = record.new_zeros(self._num_steps, self._num_slots, record.shape[1])
        self._records[:, :num_rows].index_copy_(0, self._step_1, record[None])

        # A NaN compares as false, so a sequence whose logits are not finite stops too.
        goes_on_B = (left_B > 1) & is_open_B & (logprobs_B > -torch.inf)
        left_B.sub_(1).mul_(goes_on_B)
        end_B.add_(goes_on_B)
        torch.where(goes_on_B, drawn_B, tokens_B, out=tokens_B)
        self._step_1.add_(1).remainder_(self._num_steps)

    def _run(self, step: Step, batch: list[Sequence], num_steps: int) -> NDArray[np.int32]:
        """Returns the [steps, sequences, columns] records. Their download is the only time that the host waits."""
        self._upload(batch)
        for _ in range(num_steps):
            step()
        assert self._records is not None
        return self._records[:num_steps, : len(batch)].cpu().numpy().copy()

    def _upload(self, batch: list[Sequence]) -> None:
        """Puts the batch in the first slots. Each other slot gets a finished sequence on the scratch page."""
        state_5S = np.zeros(self._state_5S.shape, np.int64)
        state_5S[2] = 1
        draws_TS = np.zeros(self._draws_TS.shape)
        tables = {window: np.full(table.shape, SCRATCH_PAGE, np.int32) for window, table in self._tables.items()}
        for slot, sequence in enumerate(batch):
            allocation = sequence.allocation
            assert allocation is not None
            draws = sequence.draws[len(sequence.token_ids) :][: min(self._num_steps, sequence.num_left)]
            draws_TS[: len(draws), slot] = draws
            if forced_ids := sequence.forced_ids[: self._num_steps]:
                draws_TS[: len(forced_ids), slot] = -1 - np.array(forced_ids)
            state_5S[:, slot] = (
                sequence.token_ids[-1],
                allocation.first,
                allocation.end + 1,
                len(draws),
                allocation.state,
            )
            for window, table in tables.items():
                table[slot] = allocation.tables[window]
        targets = (self._state_5S, self._draws_TS, *self._tables.values())
        for target, array in zip(targets, (state_5S, draws_TS, *tables.values()), strict=True):
            target.copy_(torch.from_numpy(array), non_blocking=True)
        self._step_1.zero_()

    def _replay_for(self, batch: list[Sequence]) -> Step | None:
        """Returns the smallest graph that holds the batch, capturing it on first use. None if capture fails."""
        num_rows = min(self._num_slots, max(_SMALLEST_GRAPH, 1 << (len(batch) - 1).bit_length()))
        if num_rows not in self._replays:
            step = partial(self._step, [self._cache.longest] * num_rows)
            self._upload([])  # so that warming up writes to no sequence's pages
            kind = (
                num_rows,
                self._decoding.temperature == 0,
                self._decoding.record_routes,
                self._decoding.max_episode_tokens is None,
            )
            replay = self._graphs.capture(step, kind, partial(self._verify, batch, step))
            if replay is None:
                return None
            self._replays[num_rows] = replay
        return self._replays[num_rows]

    def _verify(self, batch: list[Sequence], step: Step, replay: Step) -> None:
        """Raises unless a graph's `replay` and the eager `step` decode the same few tokens.

        The graph goes first, so that it cannot use keys that the eager step has stored.
        """
        if self._cache.states:
            batch = batch[:_SMALLEST_GRAPH]  # since their states must be copied
        ours, expected = (self._try(each, batch) for each in (replay, step))
        ours_logprobs, expected_logprobs = (records[..., _LOGPROB].view(np.float32) for records in (ours, expected))
        is_close = np.allclose(ours_logprobs, expected_logprobs, rtol=0, atol=1e-3, equal_nan=True)
        if not is_close or np.delete(ours != expected, _LOGPROB, axis=2).any():
            raise WrongResultError("a captured step gives other tokens than the eager step")

    def _try(self, step: Step, batch: list[Sequence]) -> NDArray[np.int32]:
        """Returns the records of a few steps, and puts the recurrent states back as they were."""
        slots = [sequence.allocation.state for sequence in batch if sequence.allocation is not None]
        saved = [(tensor, tensor[slots]) for layer in self._cache.states.values() for tensor in layer]
        try:
            records = self._run(step, batch, min(_VERIFIED_STEPS, self._num_steps))
        finally:
            for tensor, before in saved:
                tensor[slots] = before
        records[records[..., _NUM_LEFT] == 0] = 0  # A sequence that has stopped computes from the scratch state.
        return records
