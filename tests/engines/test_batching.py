"""Properties of splitting and packing: every supervised token is predicted once, from the right input."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_bridge.data.sample import Sample
from lora_bridge.engines.batching import split_micro_batches
from lora_bridge.engines.huggingface.packing import pack_samples
from lora_bridge.engines.megatron.packing import pack_batch

CPU = torch.device("cpu")
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@st.composite
def batches(draw):
    # Two distinct tokens, so that samples often begin alike and share a prompt.
    rows = draw(st.lists(st.lists(st.tuples(st.integers(1, 2), st.booleans()), min_size=1, max_size=9), max_size=6))
    rows = [[(7, False), (7, False), *row] for row in rows]
    return [Sample(np.array([token for token, _ in row]), np.array([flag for _, flag in row])) for row in rows]


def predictions(samples):
    """For each supervised token: the tokens before it, and itself."""
    return [(s.token_ids[:i].tolist(), s.token_ids[i]) for s in samples for i in np.flatnonzero(s.supervised)]


@seeded
@given(batches().filter(len), st.integers(1, 4), st.integers(1, 4))
def test_every_sample_goes_to_one_rank_and_ranks_get_as_many_micro_batches(samples, size, ranks):
    shares = [split_micro_batches(samples, size, rank, ranks) for rank in range(ranks)]
    assert sorted(index for share in shares for batch in share for index in batch) == list(range(len(samples)))
    assert len({len(share) for share in shares}) == 1
    assert all(len(batch) <= size for share in shares for batch in share)


@seeded
@given(st.lists(batches().filter(len), min_size=1, max_size=6), st.integers(1, 4), st.integers(1, 4))
def test_a_micro_batch_is_over_its_size_only_for_one_large_group(groups, size, ranks):
    micro_batches = [batch for rank in range(ranks) for batch in split_micro_batches(groups, size, rank, ranks)]
    assert sorted(index for batch in micro_batches for index in batch) == list(range(len(groups)))
    assert all(len(batch) == 1 or sum(len(groups[index]) for index in batch) <= size for batch in micro_batches)


@seeded
@given(batches())
def test_each_packed_prediction_sees_its_own_sample_and_no_other(samples):
    pack = pack_samples(samples, CPU)
    runs, seen = [run.tolist() for run in pack.token_ids_T.split(pack.attention.lengths)], []
    for run, path in zip(runs, pack.attention.paths, strict=True):
        before = [token for earlier in path[:-1] for token in runs[earlier]]
        seen += [before + run[: index + 1] for index in range(len(run))]
    assert pack.positions_T.tolist() == [len(context) - 1 for context in seen]
    rows = pack.predicting_rows_S.tolist()
    assert [(seen[row], target) for row, target in zip(rows, pack.targets_S.tolist(), strict=True)] == predictions(
        samples
    )


@seeded
@given(batches(), st.integers(1, 3), st.integers(1, 4))
def test_context_parallel_ranks_share_out_every_prediction(samples, cp, tp):
    found = {}
    for rank in range(cp):
        packed = pack_batch(samples, cp_rank=rank, cp=cp, multiple=tp, device=CPU)
        assert len(packed.token_ids_T) % tp == 0
        assert len(packed.token_ids_T) * cp == packed.boundaries[-1]
        for slot, row, target in zip(packed.slots_L.tolist(), packed.predicting_rows_L, packed.targets_L, strict=True):
            assert slot not in found
            found[slot] = (packed.token_ids_T[row], packed.positions_T[row], target)
    assert found == {
        slot: (seen[-1], len(seen) - 1, target) for slot, (seen, target) in enumerate(predictions(samples))
    }


def test_the_cut_is_zig_zag_within_each_sequence():
    samples = [Sample(np.arange(1, length + 1), np.arange(length) > 0) for length in (8, 3)]
    positions = [pack_batch(samples, cp_rank=r, cp=2, multiple=1, device=CPU).positions_T.tolist() for r in range(2)]
    assert positions == [[0, 1, 6, 7, 0, 3], [2, 3, 4, 5, 1, 2]]
