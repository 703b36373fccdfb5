"""The in-process sampler against transformers' own uncached forward."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lora_bridge.errors import UserError
from lora_bridge.sampling import prefill
from lora_bridge.sampling.draw import draw_tokens
from lora_bridge.sampling.protocol import Decoding, Request
from lora_bridge.sampling.sampler import LocalSampler
from lora_bridge.tasks.samplers import SharedSampler
from tests.sampling.policies import STOP_TOKENS, adapted, as_samples, full_logits, requests_of, tiny_engine
from tests.tiny_models import tiny_model

DECODING = Decoding(max_new_tokens=14, stop_token_ids=STOP_TOKENS, temperature=0.8)


def sampler_of(engine, batch_size=64):
    return LocalSampler(engine.model, engine.head.logits, batch_size)


def flat(groups):
    return [completion for group in groups for completion in group]


@pytest.mark.parametrize("start", [(), (9, 8, 7)])
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "granitemoe", "qwen2"])
@torch.no_grad()
def test_cached_decoding_equals_the_full_forward(family, start, monkeypatch):
    monkeypatch.setattr(prefill, "PREFILL_TOKENS", 20)
    requests, oracle = requests_of(start=start), adapted(tiny_model(family))
    groups = sampler_of(tiny_engine(family)).sample(requests, DECODING)
    assert [len(group) for group in groups] == [len(request.seeds) for request in requests]
    lengths = {len(completion.token_ids) for completion in flat(groups)}
    assert len(lengths) > 3
    assert max(lengths) > 6  # past the window, and past two growths of the cache
    for sample, completion in zip(as_samples(requests, groups), flat(groups), strict=True):
        logprobs = (full_logits(oracle, sample) / DECODING.temperature).log_softmax(1)
        expected = logprobs[np.arange(len(logprobs)), completion.token_ids]
        np.testing.assert_allclose(completion.logprobs, expected, atol=2e-5)


@torch.no_grad()
def test_temperature_zero_takes_the_likeliest_token():
    requests, oracle = requests_of(), adapted(tiny_model("gpt_oss"))
    groups = sampler_of(tiny_engine("gpt_oss")).sample(requests, replace(DECODING, temperature=0))
    for sample, completion in zip(as_samples(requests, groups), flat(groups), strict=True):
        assert completion.token_ids.tolist() == full_logits(oracle, sample).argmax(1).tolist()


def test_every_stop_token_ends_a_row_and_only_the_limit_truncates():
    decoding = replace(DECODING, max_new_tokens=4)
    completions = flat(sampler_of(tiny_engine("llama")).sample(requests_of((3, 7), (40, 40)), decoding))
    for completion in completions:
        *body, last = completion.token_ids.tolist()
        assert not STOP_TOKENS.intersection(body)
        assert completion.truncated == (last not in STOP_TOKENS)
        assert len(body) == 3 or not completion.truncated
    assert len({int(c.token_ids[-1]) for c in completions if not c.truncated}) > 5
    assert {c.truncated for c in completions if len(c.token_ids) == 4} == {True, False}


def test_a_row_depends_on_its_seed_and_not_on_its_batch():
    engine, requests = tiny_engine("gpt_oss"), requests_of()
    together = flat(sampler_of(engine).sample(requests, DECODING))
    singles = [Request(request.token_ids, [seed]) for request in requests for seed in request.seeds]
    alone = flat(sampler_of(engine, batch_size=1).sample(singles, DECODING))
    assert [c.token_ids.tolist() for c in together] == [c.token_ids.tolist() for c in alone]
    assert len({c.token_ids.tobytes() for c in together}) == len(together)


@torch.no_grad()
def test_tokens_come_as_often_as_their_probabilities_say():
    (request,) = requests_of((4,), (4000,))
    groups = sampler_of(tiny_engine("llama")).sample([request], Decoding(1, STOP_TOKENS, temperature=0.3))
    logits = full_logits(adapted(tiny_model("llama")), as_samples([request], groups)[0])[0]
    expected = (logits / 0.3).softmax(0).numpy() * 4000
    counts = np.bincount([completion.token_ids[0] for completion in groups[0]], minlength=len(expected))
    assert expected.max() > 200
    assert (np.abs(counts - expected) < 4 * np.sqrt(expected + 1)).all()


def test_a_draw_inverts_the_cumulative_distribution_and_never_takes_an_impossible_token():
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(1000, generator=generator)
    logits[:130] = logits[500:700] = logits[-3:] = -torch.inf
    draws = torch.rand(500, generator=generator, dtype=torch.float64)
    draws[:2] = torch.tensor([0, 1 - 1e-12], dtype=torch.float64)
    tokens, logprobs = draw_tokens(logits.expand(500, -1), draws, 1.0)
    assert tokens.tolist() == torch.searchsorted(logits.double().softmax(0).cumsum(0), draws, right=True).tolist()
    assert logprobs.isfinite().all()


def test_a_prompt_is_computed_once_and_a_finished_row_no_more():
    engine, requests, seen = tiny_engine("llama"), requests_of(start=(9, 8, 7)), []
    sampler = sampler_of(engine)
    sampler.sample(requests[:1], DECODING)  # the first rollout also probes the model
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0].numel()))
    completions = flat(sampler.sample(requests, DECODING))
    assert sum(seen) == 3 + sum(len(r.token_ids) - 3 for r in requests) + sum(len(c.token_ids) - 1 for c in completions)


def test_a_diverged_model_is_reported():
    engine = tiny_engine("llama")
    engine.adapters[0].lora_b.data.fill_(torch.nan)
    with pytest.raises(UserError, match="not finite"):
        SharedSampler(sampler_of(engine)).sample(requests_of(), DECODING)
