"""Continuous batching and the paged cache: whatever the slots and the memory, the same completions come out."""

import gc
import weakref

import numpy as np
import pytest
import torch

from lora_bridge.models.huggingface.attention import AttentionLayer
from lora_bridge.sampling import sampler as sampler_module
from lora_bridge.sampling.cache import PAGE_SIZE, CachedLayer, Demand, PagedCache, plan_pages
from lora_bridge.sampling.protocol import Decoding, Request
from lora_bridge.sampling.runner import DecodeRunner
from lora_bridge.sampling.scheduler import Scheduler
from lora_bridge.sampling.sequence import Sequence
from tests.engines.tiny_engines import adapted
from tests.sampling.policies import assert_same, assert_sampled_from, flat, requests_of, sampler_of
from tests.tiny_models import VOCABULARY, tiny_model

DECODING = Decoding(50, frozenset(range(0, VOCABULARY, 30)), record_routes=True)
REQUESTS = requests_of((1, 16, 17, 40), (3, 1, 5, 2))
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model():
    return adapted(tiny_model("gpt_oss"))


@pytest.fixture(scope="module")
def expected(model):
    groups = sampler_of(model).sample(REQUESTS, DECODING)
    assert_sampled_from(adapted(tiny_model("gpt_oss")), REQUESTS, groups, 1.0)
    return groups


@pytest.fixture
def batches(monkeypatch):
    """Gets the seeds of each batch that is decoded."""
    seen, decode = [], DecodeRunner.decode
    monkeypatch.setattr(
        DecodeRunner,
        "decode",
        lambda self, batch: seen.append([s.request.seeds[s.place] for s in batch]) or decode(self, batch),
    )
    return seen


@pytest.mark.parametrize("num_steps", [1, 7])
def test_a_finished_sequences_slot_goes_to_a_waiting_one(model, expected, batches, num_steps, monkeypatch):
    monkeypatch.setitem(sampler_module._STEPS_AT_ONCE, "cpu", num_steps)
    assert_same(sampler_of(model, batch_size=3).sample(REQUESTS, DECODING), expected)
    last_start = next(index for index, batch in enumerate(batches) if REQUESTS[-1].seeds[-1] in batch)
    assert sum(len(batch) < 3 for batch in batches[:last_start]) <= sum(len(c.token_ids) == 1 for c in flat(expected))
    assert max(map(len, batches)) == 3


@pytest.mark.parametrize(("free_bytes", "num_steps"), [(0, 1), (0, 7), (200_000, 1), (200_000, 16)])
def test_a_short_cache_makes_sequences_wait_and_recompute(model, batches, free_bytes, num_steps, monkeypatch):
    decoding = Decoding(40, frozenset(), record_routes=True)
    expected = sampler_of(model).sample(REQUESTS, decoding)
    batches.clear()
    monkeypatch.setattr(sampler_module, "free_bytes", lambda device: free_bytes)
    monkeypatch.setitem(sampler_module._STEPS_AT_ONCE, "cpu", num_steps)
    contexts, run_prefills = [], sampler_module.run_prefills

    def note_prefills(policy, cache, prefills):
        contexts.extend(len(prefill.sequences[0].token_ids) for prefill in prefills)
        run_prefills(policy, cache, prefills)

    monkeypatch.setattr(sampler_module, "run_prefills", note_prefills)
    assert_same(sampler_of(model).sample(REQUESTS, decoding), expected)
    assert 1 < max(map(len, batches)) < 11
    assert max(contexts) > 1, "no sequence was recomputed"


def test_running_out_of_memory_halves_the_cache_and_loses_nothing(model, expected, monkeypatch, capsys):
    caches, decode = [], DecodeRunner.decode

    def fail_in_a_large_cache(runner, batch):
        caches.append(sum(layer.key_SMD.numel() for layer in runner._cache.layers.values()))
        if len(caches) > 5 and caches[-1] == caches[0]:
            raise torch.OutOfMemoryError
        decode(runner, batch)

    monkeypatch.setattr(DecodeRunner, "decode", fail_in_a_large_cache)
    assert_same(sampler_of(model).sample(REQUESTS, DECODING), expected)
    assert caches[-1] < 0.55 * caches[0]
    assert "smaller KV cache" in capsys.readouterr().out

    monkeypatch.setattr(DecodeRunner, "decode", lambda *_: (_ for _ in ()).throw(torch.OutOfMemoryError()))
    with pytest.raises(torch.OutOfMemoryError):
        sampler_of(model).sample(REQUESTS, DECODING)


def test_the_cache_is_handed_back_and_the_model_is_left_as_it_was(model, monkeypatch):
    tensors, decode = [], DecodeRunner.decode
    monkeypatch.setattr(
        DecodeRunner,
        "decode",
        lambda self, batch: tensors.append(weakref.ref(self._cache.layers[0].key_SMD)) or decode(self, batch),
    )
    sampler = sampler_of(model)
    gc.disable()  # a reference cycle would keep the memory into the training pass
    try:
        sampler.sample(REQUESTS, DECODING)
        assert tensors[0]() is None
    finally:
        gc.enable()
    assert not any("forward" in vars(layer.mlp.router) for layer in model.model.layers)


def layers_with(*windows):
    shape = torch.Size([1, 1])
    return [CachedLayer(AttentionLayer(i, 1.0, w, None), shape, shape, torch.float32) for i, w in enumerate(windows)]


def pages_in_use(cache, window):
    return sum(count > 0 for count in cache.pools[window].references)


def test_a_group_stores_its_prompt_once_and_a_window_layer_only_its_window():
    request = Request(np.arange(10 * PAGE_SIZE - 3), range(4))
    sequences = [Sequence(request, seed, Decoding(400, frozenset())) for seed in request.seeds]
    cache = PagedCache(layers_with(None, 20), {None: 200, 20: 200}, 600, CPU)
    scheduler = Scheduler(sequences, cache, num_slots=4, num_steps=1)
    (prefill,) = scheduler.admit()
    assert prefill.sequences == sequences
    assert (pages_in_use(cache, None), pages_in_use(cache, 20)) == (10 + 4, 2 + 4)
    for sequence in sequences:
        sequence.allocation.end += PAGE_SIZE - 1
    for _ in range(19):
        for sequence in scheduler.next_batch():
            sequence.allocation.end += PAGE_SIZE
    scheduler.next_batch()
    assert (pages_in_use(cache, None), pages_in_use(cache, 20)) == (10 + 4 * 20, 4 * 2)


@pytest.mark.parametrize("seed", range(40))
def test_every_key_that_a_step_reads_is_its_own(seed):
    """Plays random rollouts on a cache in which a token's slot holds the whole text up to that token."""
    random = np.random.default_rng(seed)
    num_slots, num_steps, limit, window = (int(random.integers(1, high)) for high in (7, 20, 70, 40))
    requests = [
        Request(random.integers(9, size=random.integers(1, 60)), range(random.integers(1, 6))) for _ in range(5)
    ]
    sequences = [Sequence(r, seed, Decoding(limit, frozenset([0]))) for r in requests for seed in r.seeds]
    layers, demand = (
        layers_with(None, window),
        Demand([len(r.token_ids) for r in requests], num_slots, limit, num_steps),
    )
    is_ample = seed % 4 == 0
    pages = plan_pages(layers, demand, 1e9 if is_ample else random.integers(4000))
    cache = PagedCache(layers, pages, demand.longest, CPU)
    scheduler, stored, num_prefills = Scheduler(sequences, cache, num_slots, num_steps), {}, 0

    def slot(allocation, window, position):
        entry, offset = divmod(allocation.first + position, PAGE_SIZE)
        return (window, allocation.tables[window][entry], offset) if entry in allocation.held[window] else None

    def add_token(sequence):
        sequence.token_ids.append(int(random.integers(40)))
        sequence.logprobs.append(0.0)

    for _ in range(5000):
        for prefill in scheduler.admit():
            num_prefills += 1
            text = prefill.token_ids.tolist()
            stored |= {slot(prefill.allocation, w, i): text[: i + 1] for w in pages for i in range(len(text))}
            for sequence in prefill.sequences:
                if not sequence.token_ids:
                    add_token(sequence)
        stored.pop(None, None)
        scheduler.retire()
        batch = scheduler.next_batch()
        for sequence in batch * num_steps:
            if not sequence.is_finished:
                text = [*sequence.request.token_ids.tolist(), *sequence.token_ids]
                for pool in pages:
                    newest = slot(sequence.allocation, pool, len(text) - 1)
                    assert newest is not None
                    stored[newest] = text
                    for position in range(len(text))[-(pool or len(text)) :]:
                        assert stored[slot(sequence.allocation, pool, position)] == text[: position + 1]
                sequence.allocation.end += 1
                add_token(sequence)
        scheduler.retire()
    assert all(sequence.is_finished for sequence in sequences)
    assert {window: len(pool.free) for window, pool in cache.pools.items()} == pages
    assert num_prefills == len(requests) or not is_ample
