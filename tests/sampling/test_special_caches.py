"""What the cache holds besides each layer's own keys and values: recurrent state, latents and shared keys."""

import pytest
import torch

from lora_bridge.sampling import sampler as sampler_module
from lora_bridge.sampling.cache import CacheSize, Demand, plan_cache
from lora_bridge.sampling.protocol import Decoding
from tests.engines.tiny_engines import adapted
from tests.sampling.policies import STOP_TOKENS, assert_same, assert_sampled_from, requests_of, sampler_of
from tests.sampling.recording import record_in_place_of_graphs
from tests.tiny_models import tiny_model

REQUESTS = requests_of((1, 2, 13), (2, 1, 4), start=(7, 8))
DECODING = Decoding(20, frozenset())


@pytest.fixture(scope="module")
def hybrid():
    return adapted(tiny_model("qwen3_5_text"))


@pytest.fixture(scope="module")
def expected(hybrid):
    groups = sampler_of(hybrid).sample(REQUESTS, DECODING)
    assert_sampled_from(adapted(tiny_model("qwen3_5_text")), REQUESTS, groups, 1.0)
    return groups


def test_a_state_is_right_after_eviction_and_in_a_group_larger_than_the_free_slots(hybrid, expected, monkeypatch):
    monkeypatch.setattr(sampler_module, "plan_cache", lambda *_: CacheSize({None: 5}, num_states=3, num_bytes=0))
    prefills, run_prefills = [], sampler_module.run_prefills

    def note_prefills(policy, cache, batch):
        prefills.extend((len(each.sequences), len(each.sequences[0].token_ids)) for each in batch)
        run_prefills(policy, cache, batch)

    monkeypatch.setattr(sampler_module, "run_prefills", note_prefills)
    assert_same(sampler_of(hybrid).sample(REQUESTS, DECODING), expected)
    group_sizes, num_tokens = zip(*prefills, strict=True)
    assert 1 < max(group_sizes) < 4
    assert max(num_tokens) > 1, "no sequence was recomputed"


@pytest.mark.filterwarnings("error:The fast path")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5_text", {}),
        ("nemotron_h", {"layers_block_type": ["linear_attention", "full_attention"], "num_hidden_layers": 2}),
        ("deepseek_v3", {"first_k_dense_replace": 2}),
        ("llama4_text", {"interleave_moe_layer_step": 3}),
    ],
)
def test_a_replayed_step_gives_the_eager_tokens(family, changes, monkeypatch):
    """The models are dense, since on a CPU the plain experts read their offsets on the host."""
    monkeypatch.setitem(sampler_module._STEPS_AT_ONCE, "cpu", 5)
    model, decoding = adapted(tiny_model(family, **changes)), Decoding(11, STOP_TOKENS)
    eager = sampler_of(model, cuda_graphs=False).sample(REQUESTS, decoding)
    recordings = record_in_place_of_graphs(monkeypatch)
    assert_same(sampler_of(model, batch_size=5).sample(REQUESTS, decoding), eager)
    assert recordings[0].num_replays > 10


def test_states_and_pages_share_a_small_budget(hybrid):
    policy, demand = sampler_of(hybrid)._policy, Demand([40] * 8, 32, 100, 1, most_resident=35)
    ample = plan_cache(policy.layers, policy.recurrent_layers, demand, 1e9)
    half = plan_cache(policy.layers, policy.recurrent_layers, demand, ample.num_bytes / 2)
    assert (ample.num_states, half.num_states) == (35, 17)
    assert 0.45 * ample.num_bytes < half.num_bytes <= 0.5 * ample.num_bytes
    assert plan_cache(policy.layers, policy.recurrent_layers, demand, -1e9).num_states == 1


@torch.no_grad()
def test_latent_attention_caches_one_head():
    policy = sampler_of(tiny_model("deepseek_v3"))._policy
    with policy.sampling(record_routes=False):
        assert {(layer.key_shape, layer.value_shape) for layer in policy.layers} == {((1, 16 + 8), (1, 16))}


def test_layers_that_share_keys_cache_them_once():
    layer_types = ["sliding_attention", "full_attention"] * 2
    model = tiny_model("gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, layer_types=layer_types)
    assert [layer.shares_with for layer in sampler_of(model)._policy.layers] == [None, None, 0, 1]
