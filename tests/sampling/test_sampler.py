"""The in-process sampler against transformers' own uncached forward."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from lora_bridge import progress
from lora_bridge.sampling import prefill
from lora_bridge.sampling.draw import draw_tokens
from lora_bridge.sampling.protocol import Decoding, Request
from tests.engines.tiny_engines import adapted, full_logits
from tests.sampling.policies import STOP_TOKENS, as_samples, assert_sampled_from, flat, requests_of, sampler_of
from tests.tiny_models import tiny_model

DECODING = Decoding(max_new_tokens=14, stop_token_ids=STOP_TOKENS, temperature=0.8)


def sampler_for(family, **options):
    return sampler_of(adapted(tiny_model(family)), **options)


@pytest.mark.parametrize("start", [(), (9, 8, 7)])
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "granitemoe", "qwen2"])
@torch.no_grad()
def test_cached_decoding_equals_the_full_forward(family, start, monkeypatch):
    monkeypatch.setattr(prefill, "PREFILL_TOKENS", 20)
    requests, oracle = requests_of(start=start), adapted(tiny_model(family))
    groups = sampler_for(family).sample(requests, DECODING)
    assert [len(group) for group in groups] == [len(request.seeds) for request in requests]
    lengths = {len(completion.token_ids) for completion in flat(groups)}
    assert len(lengths) > 3
    assert max(lengths) > 6  # past the window
    assert_sampled_from(oracle, requests, groups, DECODING.temperature)


@torch.no_grad()
def test_temperature_zero_takes_the_likeliest_token():
    requests, oracle = requests_of(), adapted(tiny_model("gpt_oss"))
    groups = sampler_for("gpt_oss").sample(requests, replace(DECODING, temperature=0))
    for sample, completion in zip(as_samples(requests, groups), flat(groups), strict=True):
        assert completion.token_ids.tolist() == full_logits(oracle, sample).argmax(1).tolist()


def test_every_stop_token_ends_a_row_and_only_the_limit_truncates():
    decoding = replace(DECODING, max_new_tokens=4)
    completions = flat(sampler_for("llama").sample(requests_of((3, 7), (40, 40)), decoding))
    for completion in completions:
        *body, last = completion.token_ids.tolist()
        assert not STOP_TOKENS.intersection(body)
        assert completion.truncated == (last not in STOP_TOKENS)
        assert len(body) == 3 or not completion.truncated
    assert len({int(c.token_ids[-1]) for c in completions if not c.truncated}) > 5
    assert {c.truncated for c in completions if len(c.token_ids) == 4} == {True, False}


def test_a_row_depends_on_its_seed_and_not_on_its_batch():
    requests = requests_of()
    together = flat(sampler_for("gpt_oss").sample(requests, DECODING))
    singles = [Request(request.token_ids, [seed]) for request in requests for seed in request.seeds]
    alone = flat(sampler_for("gpt_oss", batch_size=1).sample(singles, DECODING))
    assert [c.token_ids.tolist() for c in together] == [c.token_ids.tolist() for c in alone]
    assert len({c.token_ids.tobytes() for c in together}) == len(together)


@torch.no_grad()
def test_tokens_come_as_often_as_their_probabilities_say():
    (request,) = requests_of((4,), (4000,))
    groups = sampler_for("llama").sample([request], Decoding(1, STOP_TOKENS, temperature=0.3))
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
    model, requests, seen = adapted(tiny_model("llama")), requests_of(start=(9, 8, 7)), []
    sampler = sampler_of(model)
    sampler.sample(requests[:1], DECODING)  # the first rollout also probes the model
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0].numel()))
    completions = flat(sampler.sample(requests, DECODING))
    assert sum(seen) == 3 + sum(len(r.token_ids) - 3 for r in requests) + sum(len(c.token_ids) - 1 for c in completions)


def test_a_completion_ends_where_its_logits_are_not_finite():
    model = adapted(tiny_model("llama", tie_word_embeddings=False))
    model.get_input_embeddings().weight.data[1::2] = torch.nan
    requests = [Request(np.array([2, 4]), range(20))]
    completions = flat(sampler_of(model).sample(requests, Decoding(30, frozenset())))
    for completion in completions:
        first_odd = int((completion.token_ids % 2).argmax())
        assert np.isfinite(completion.logprobs).tolist() == [True] * (first_odd + 1) + [False]


def test_a_long_rollout_shows_its_progress(monkeypatch, capsys):
    sampler_for("llama").sample(requests_of(), DECODING)
    assert not capsys.readouterr().out
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    sampler_for("llama").sample(requests_of(), DECODING)
    lines = capsys.readouterr().out.splitlines()
    done = [
        int(re.fullmatch(r"Sampling: (\d+)/13 answers  [\d,]+ tokens/s  about \d:\d\d:\d\d left", x)[1]) for x in lines
    ]
    assert done == sorted(done)
    assert done[0] < done[-1] == 13
