"""Episodes of several turns: each turn comes from the model's own distribution, on a cache that is kept."""

from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

from lora_bridge.sampling import sampler as sampler_module
from lora_bridge.sampling import scheduler
from lora_bridge.sampling.protocol import Decoding, NextTurn, Request
from lora_bridge.sampling.stock import StockSampler
from tests.engines.tiny_engines import adapted
from tests.sampling.policies import STOP_TOKENS, assert_same, assert_sampled_from, requests_of, sampler_of
from tests.sampling.recording import record_in_place_of_graphs
from tests.tiny_models import VOCABULARY, tiny_model

DECODING = Decoding(9, STOP_TOKENS, record_routes=True, max_episode_tokens=80)


def play(sampler, decoding=DECODING):
    """Returns each turn as a request with all that came before it, and a group of one. Episodes have 1 to 3 turns."""
    turns = {}

    def with_replies(request):
        contexts = [request.token_ids] * len(request.seeds)

        def on_turn(place, turn):
            seed = request.seeds[place]
            own = turns.setdefault(seed, [])
            own.append((Request(contexts[place], [0]), [turn]))
            random = np.random.default_rng([seed, len(own)])
            token_ids = np.append(random.integers(VOCABULARY, size=random.integers(20)), min(STOP_TOKENS))
            contexts[place] = np.concatenate([contexts[place], turn.token_ids, token_ids])
            reply = Future()
            reply.set_result(NextTurn(token_ids, 9 - 2 * len(own)) if len(own) <= seed % 3 else None)
            return reply

        return replace(request, on_turn=on_turn)

    sampler.sample([with_replies(request) for request in requests_of()], decoding)
    assert all(len(own) == seed % 3 + 1 for seed, own in turns.items())
    assert all(len(turn.token_ids) <= 9 - 2 * i for own in turns.values() for i, (_, [turn]) in enumerate(own))
    return tuple(zip(*(turn for seed in sorted(turns) for turn in turns[seed]), strict=True))


@pytest.fixture(scope="module", params=["gpt_oss", "nemotron_h"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family):
    return adapted(tiny_model(family))


@pytest.fixture(scope="module")
def expected(family, model):
    requests, groups = play(sampler_of(model))
    assert_sampled_from(adapted(tiny_model(family)), requests, groups, 1.0)
    for request, [turn] in zip(requests, groups, strict=True):
        assert len(turn.routes) == len(request.token_ids) + len(turn.token_ids) - 1
    return groups


def test_no_token_is_computed_twice(model, expected, monkeypatch):
    contexts = []
    prefill = sampler_module.run_prefills

    def recorded(policy, cache, prefills):
        contexts.extend(len(each.token_ids) for each in prefills)
        prefill(policy, cache, prefills)

    monkeypatch.setattr(sampler_module, "run_prefills", recorded)
    assert_same(play(sampler_of(model))[1], expected)
    assert contexts == [len(request.token_ids) for request in requests_of()]


@pytest.mark.parametrize(
    ("slots", "num_steps", "free_bytes", "most_forced", "steps_to_wait"),
    [(3, 7, 1e9, 256, 2), (64, 1, 1e9, 8, 256), (5, 4, 0, 256, 256), (5, 1, 60_000, 12, 3)],
)
def test_scheduling_changes_nothing(
    model, expected, monkeypatch, slots, num_steps, free_bytes, most_forced, steps_to_wait
):
    monkeypatch.setitem(sampler_module._STEPS_AT_ONCE, "cpu", num_steps)
    monkeypatch.setattr(sampler_module, "free_bytes", lambda device: free_bytes)
    monkeypatch.setattr(scheduler, "_MOST_FORCED_TOKENS", most_forced)
    monkeypatch.setattr(scheduler, "_STEPS_TO_WAIT", steps_to_wait)
    assert_same(play(sampler_of(model, slots))[1], expected)


@pytest.mark.filterwarnings("error:The fast path")
def test_a_replayed_step_feeds_replies_to_the_model(monkeypatch):
    """A dense model, since on a CPU the plain experts read their offsets on the host."""
    monkeypatch.setitem(sampler_module._STEPS_AT_ONCE, "cpu", 5)
    recordings = record_in_place_of_graphs(monkeypatch)
    requests, groups = play(sampler_of(adapted(tiny_model("qwen3"))), replace(DECODING, record_routes=False))
    assert_sampled_from(adapted(tiny_model("qwen3")), requests, groups, 1.0)
    assert sum(recording.num_replays for recording in recordings) > 2 * DECODING.max_new_tokens


def test_the_fallback_sampler_plays_the_same_turns(family, expected):
    assert_same(play(StockSampler(adapted(tiny_model(family)), batch_size=5))[1], expected)
