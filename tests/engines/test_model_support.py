"""Every model in the table of docs/models.md takes the paths that it lists, and computes what transformers does."""

import re

import numpy as np
import pytest
import torch

from lora_bridge.data.sample import Sample
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.protocol import EngineSettings, Scoring
from lora_bridge.families import all_families
from lora_bridge.sampling.protocol import Decoding
from lora_bridge.sampling.sampler import LocalSampler
from tests.engines.tiny_engines import adapted, gradients, joined
from tests.sampling.policies import STOP_TOKENS, as_samples, assert_sampled_from, flat, requests_of
from tests.support.ranks import ROOT
from tests.tiny_models import EVERY_FAMILY, plain_logprobs, ragged_samples, sft_loss, tiny_model, worst_error

pytestmark = pytest.mark.filterwarnings("ignore:The fast path")

WITHOUT_RECORD = {
    "gpt2": {},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 32, "dropout": 0.1},
    "mamba": {"state_size": 4},
    "bloom": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.5},
}
# The last two layers reuse the keys and values of the first two.
SHARED_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
SHARED_KEYS |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
CHANGES = WITHOUT_RECORD | {"gemma4_text": SHARED_KEYS}
QUICK = ("qwen3_5_moe", "nemotron_h", "deepseek_v3", "llama4_text", "mamba")


def documented_paths():
    text = (ROOT / "docs/models.md").read_text()
    rows = re.findall(r"^\|[^|]+\| (`.+`) \| (packed|padded) \| (paged|stock) \|", text, re.MULTILINE)
    return {name: paths for names, *paths in rows for name in re.findall(r"`(\w+)`", names)}


def build(family):
    return adapted(tiny_model(family, **CHANGES.get(family, {})))


def test_the_table_lists_every_family():
    assert documented_paths().keys() == EVERY_FAMILY.keys() | WITHOUT_RECORD.keys()
    assert not WITHOUT_RECORD.keys() & all_families().keys()


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in documented_paths()]
)
def test_a_model_trains_and_samples_as_in_transformers_on_its_documented_paths(family):
    oracle = build(family)
    engine = TransformersEngine(
        build(family), EngineSettings(micro_batch_size=9, recompute=True, sampling_batch_size=5)
    )

    # Ragged rows, and three that share a prompt and part ways one token and two tokens after it.
    prompt = np.arange(30, 39)
    answers = ([5, 6, 7, 8, 9], [5, 6, 9, 9], [5, 2, 3, 4, 5, 6])
    samples = ragged_samples(6) + [Sample(np.r_[prompt, x], np.arange(9 + len(x)) >= 9) for x in answers]
    result = engine.forward_backward(samples, sft_loss(samples))
    expected = torch.cat([plain_logprobs(oracle, sample) for sample in samples])
    (-expected.mean()).backward()
    assert result.loss == pytest.approx(-expected.mean().item(), abs=1e-4)
    torch.testing.assert_close(joined(result.scores), expected.detach(), atol=1e-4, rtol=0)
    assert worst_error(gradients(engine.model), gradients(oracle)) < 1e-4

    requests = requests_of((1, 6, 15), (2, 3, 2))
    groups = engine.sample(requests, Decoding(12, STOP_TOKENS, temperature=0.8))
    assert_sampled_from(oracle, requests, groups, 0.8, atol=1e-4)
    trained = joined(engine.forward(as_samples(requests, groups), Scoring(temperature=0.8)))
    assert np.abs(trained.numpy() - np.concatenate([each.logprobs for each in flat(groups)])).max() < 1e-4

    training = "packed" if engine._padded is None else "padded"
    sampling = "paged" if isinstance(engine._sampler, LocalSampler) else "stock"
    assert [training, sampling] == documented_paths()[family]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "kimi_k25", "gemma4", "nemotron_h", "llama4"])
def test_the_trainer_replays_the_samplers_routes(family):
    engine, requests = (
        TransformersEngine(build(family), EngineSettings(micro_batch_size=4)),
        requests_of((3, 6), (2, 1)),
    )
    groups = engine.sample(requests, Decoding(4, frozenset(), record_routes=True))
    samples, sampled = as_samples(requests, groups), np.concatenate([each.logprobs for each in flat(groups)])
    np.testing.assert_allclose(joined(engine.forward(samples)), sampled, atol=1e-4)
    for sample in samples:
        sample.routes[:] ^= 1  # each expert's neighbour
    assert np.abs(joined(engine.forward(samples)).numpy() - sampled).max() > 1e-3
