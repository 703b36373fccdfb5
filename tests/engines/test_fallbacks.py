"""The model's own forward pass and cache, where the fast paths fail their checks."""

import numpy as np
import pytest
import torch

from lora_bridge import UserError
from lora_bridge.engines.huggingface import engine as engine_module
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.huggingface.padding import PaddedForward
from lora_bridge.engines.protocol import EngineSettings, Scoring
from lora_bridge.models.huggingface import attention, packed
from lora_bridge.models.huggingface.attention import AttentionLayer
from lora_bridge.models.huggingface.recurrence import TreeRecurrence
from lora_bridge.ops import recurrent
from lora_bridge.ops.registry import FAST_PATHS
from lora_bridge.sampling.protocol import Decoding
from lora_bridge.sampling.stock import StockSampler
from tests.engines.tiny_engines import adapted, gradients, joined, tiny_engine
from tests.sampling.policies import STOP_TOKENS, as_samples, assert_same, assert_sampled_from, requests_of
from tests.tiny_models import ragged_samples, sft_loss, tiny_model, worst_error

REQUESTS = requests_of((6, 1, 9), (2, 1, 2))
DECODING = Decoding(6, STOP_TOKENS, temperature=0.7)


@pytest.fixture(autouse=True)
def warn_anew(monkeypatch):
    for path in FAST_PATHS.values():
        monkeypatch.setattr(path, "_warned", set())


def padded_engine(family, *failing, **settings):
    def fail(*_):
        raise UserError("it was made to fail")

    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="it was made to fail"):  # noqa: PT031
        for name in ("check_forward", *failing):
            patch.setattr(engine_module, name, fail)
        return tiny_engine(family, **settings)


@pytest.mark.parametrize("failing", [(), ("check_head",)])
def test_the_fallback_gives_the_fast_paths_tokens_routes_scores_and_gradients(failing):
    fast, padded = tiny_engine("qwen3_moe"), padded_engine("qwen3_moe", *failing, micro_batch_size=3, recompute=True)
    padded.model.generation_config.update(repetition_penalty=5.0, eos_token_id=list(range(100)), num_beams=2)
    decoding, scoring = Decoding(6, STOP_TOKENS, 0.7, record_routes=True), Scoring(0.7, entropy=True)
    groups = fast.sample(REQUESTS, decoding)
    assert_same(padded.sample(REQUESTS, decoding), groups)
    assert padded.model.generation_config.repetition_penalty == 5.0

    samples = as_samples(REQUESTS, groups)
    for sample in samples:
        sample.routes[:] = (sample.routes + 1) % 4  # other experts than the routers would choose
    ours, expected = (each.forward_backward(samples, sft_loss(samples), scoring).scores for each in (padded, fast))
    torch.testing.assert_close(joined(ours), joined(expected), atol=2e-5, rtol=0)
    torch.testing.assert_close(ours[0].entropy, expected[0].entropy, atol=2e-5, rtol=0)
    assert worst_error(gradients(padded.model), gradients(fast.model)) < 1e-4


def test_padded_micro_batches_are_sorted_by_length(monkeypatch):
    seen, scores = [], PaddedForward.scores

    def note(forward, samples, scoring):
        seen.append(list(map(len, samples)))
        return scores(forward, samples, scoring)

    monkeypatch.setattr(PaddedForward, "scores", note)
    padded_engine("llama", micro_batch_size=2).forward(ragged_samples(6))
    assert sorted(seen) == [[4, 5], [6, 11], [17, 23]]


@pytest.mark.parametrize(
    ("ignored", "off"),
    [
        ({"attention_mask"}, ["padded prompts"]),
        ({"past_key_values", "cache"}, ["padded prompts", "the model's own cache"]),
    ],
)
def test_a_model_that_ignores_padding_or_its_cache_still_samples_its_policy(ignored, off):
    engine = padded_engine("llama")
    engine.model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | dict.fromkeys(ignored & kwargs.keys())), with_kwargs=True
    )
    with pytest.warns(UserWarning, match="The fast path") as warned:
        groups = engine.sample(REQUESTS, DECODING)
    assert [name for name in FAST_PATHS if any(f"'{name}'" in str(each.message) for each in warned)] == off
    assert_sampled_from(adapted(tiny_model("llama")), REQUESTS, groups, 0.7)


@pytest.mark.parametrize("part", ["convolve", "scan"])
def test_a_state_or_convolution_that_runs_on_between_samples_is_found(part, monkeypatch):
    method = getattr(TreeRecurrence, part)

    def as_one_sequence(tree, *arguments):
        return method(TreeRecurrence([int(np.sum(tree.lengths))], [[0]], tree.device), *arguments)

    monkeypatch.setattr(TreeRecurrence, part, as_one_sequence)
    with pytest.warns(UserWarning, match="'packing' is off.*recurrent layer"):
        tiny_engine("qwen3_5_text")


@pytest.mark.parametrize("fault", ["a window in place of chunks", "a temperature by the place in the row"])
def test_the_check_reaches_past_llama_4s_real_chunks_and_temperature_steps(fault, monkeypatch):
    if "window" in fault:
        monkeypatch.setattr(attention, "AttentionLayer", lambda *settings: AttentionLayer(*settings[:4]))
    else:
        monkeypatch.setattr(packed, "_with_temperature_by_position", lambda _, own, *args, **kw: own(*args, **kw))
    with pytest.warns(UserWarning, match="'packing' is off"):
        TransformersEngine(tiny_model("llama4_text", attention_chunk_size=8192, floor_scale=8192), EngineSettings())


def test_a_packed_forward_pass_that_gives_nan_is_found(monkeypatch):
    forward = engine_module.packed_forward
    monkeypatch.setattr(engine_module, "packed_forward", lambda *arguments: forward(*arguments) * torch.nan)
    with pytest.warns(UserWarning, match="'packing' is off"):
        tiny_engine("llama")


def test_a_paged_sampler_that_loses_its_state_gives_way_to_the_models_own_cache(monkeypatch):
    monkeypatch.setattr(
        recurrent, "step", lambda inputs, states, slots: recurrent.plain_step(inputs, states * 0, slots)
    )
    engine = tiny_engine("qwen3_5_text")
    with pytest.warns(UserWarning, match="'paged sampler' is off"):
        groups = engine.sample(REQUESTS, DECODING)
    assert isinstance(engine._sampler, StockSampler)
    assert_sampled_from(adapted(tiny_model("qwen3_5_text")), REQUESTS, groups, 0.7)
    assert engine._padded is None
    assert torch.isfinite(joined(engine.forward(as_samples(REQUESTS, groups)))).all()
