"""Captured decoding against eager decoding. Without a GPU, a recording of the step's operators is the graph."""

import warnings
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from lora_bridge import adapters_disabled
from lora_bridge.models.huggingface import decode_layers
from lora_bridge.sampling import sampler as sampler_module
from lora_bridge.sampling.protocol import Decoding
from lora_bridge.sampling.runner import DecodeRunner
from tests.devices import DEVICES, needs_gpu
from tests.engines.tiny_engines import adapted
from tests.ops.interpreter import INTERPRETER
from tests.sampling.policies import (
    as_samples,
    assert_same,
    assert_sampled_from,
    flat,
    packed,
    requests_of,
    sampler_of,
    tokens_of,
)
from tests.sampling.recording import record, record_in_place_of_graphs
from tests.tiny_models import VOCABULARY, plain_logprobs, randomise_b, tiny_model

DECODING = Decoding(40, frozenset(range(0, VOCABULARY, 25)), temperature=0.9)
REQUESTS = requests_of((1, 15, 16, 33, 6), (6, 1, 9, 2, 7))
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")


@pytest.fixture(autouse=True)
def several_steps_at_once(monkeypatch):
    monkeypatch.setitem(sampler_module._STEPS_AT_ONCE, "cpu", 5)


def windowed_model():
    """A dense model, since on a CPU the plain experts read their offsets on the host."""
    layer_types = ["sliding_attention", "full_attention"]
    return adapted(tiny_model("qwen3", use_sliding_window=True, sliding_window=5, layer_types=layer_types))


def sample_with_an_update(sampler, model, requests, decoding, update_after):
    """Changes the adapter in the middle of the rollout, as an optimizer does: in place."""
    randomise_b(model)
    calls, decode = [], DecodeRunner.decode

    def decode_then_update(runner, batch):
        decode(runner, batch)
        calls.append(len(batch))
        if len(calls) == update_after:
            randomise_b(model, seed=2)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DecodeRunner, "decode", decode_then_update)
        return sampler.sample(requests, decoding)


@pytest.mark.filterwarnings("error:The fast path")
def test_a_replayed_step_gives_the_eager_tokens_and_runs_no_model_code(monkeypatch):
    model, calls = windowed_model(), []
    eager = sampler_of(model, batch_size=12, cuda_graphs=False)
    unchanged = eager.sample(REQUESTS, DECODING)
    expected = sample_with_an_update(eager, model, REQUESTS, DECODING, update_after=3)
    assert tokens_of(expected) != tokens_of(unchanged)
    assert max(len(c.token_ids) for c in flat(expected)) > 32  # past two pages

    recordings = record_in_place_of_graphs(monkeypatch)
    sampler = sampler_of(model, batch_size=12)
    model.base_model.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append(kwargs["attention_pattern"]), with_kwargs=True
    )
    assert_same(sample_with_an_update(sampler, model, REQUESTS, DECODING, update_after=3), expected)
    assert len(recordings) == 2  # for 12 rows and for 8
    assert sum(recording.num_replays for recording in recordings) > 50
    # For each graph: the warm-up, the recording, and three tokens to compare with.
    assert sum(isinstance(pattern, decode_layers.PagedAttention) for pattern in calls) == 2 * 5


@pytest.mark.filterwarnings("error:The fast path")
def test_a_graph_sees_updates_and_disabled_adapters_between_rollouts(monkeypatch):
    recordings, model, oracle = record_in_place_of_graphs(monkeypatch), windowed_model(), windowed_model()
    sampler, requests = sampler_of(model), requests_of((3,), (2,))
    for seed in (1, 2):
        randomise_b(model, seed)
        randomise_b(oracle, seed)
        assert_sampled_from(oracle, requests, sampler.sample(requests, DECODING), DECODING.temperature)
        with adapters_disabled(model), adapters_disabled(oracle):
            assert_sampled_from(oracle, requests, sampler.sample(requests, DECODING), DECODING.temperature)
    assert [recording.num_replays > 0 for recording in recordings] == [True] * 4


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda x: x * (x.sum().item() != 0), "reads a value on the host"),
        (lambda x: x * len(x.tolist()) ** 0, "reads a value on the host"),
        (lambda x: x + torch.tensor([0.0]), "copies a tensor from the host"),
        (lambda x: x + 0 * x[x > 0].sum(), "changed its shape"),
    ],
)
def test_a_step_that_cannot_be_captured_warns_and_decodes_eagerly(fault, reason, monkeypatch):
    model = windowed_model()
    expected = sampler_of(model).sample(REQUESTS, DECODING)
    record_in_place_of_graphs(monkeypatch)
    model.model.norm.register_forward_hook(lambda module, args, output: fault(output))
    with pytest.warns(UserWarning, match=f"'CUDA graphs' is off.*{reason}"):
        assert_same(sampler_of(model).sample(REQUESTS, DECODING), expected)


def test_a_graph_that_differs_from_the_eager_step_is_dropped(monkeypatch):
    def record_without_the_cache_writes(step):
        recording = record(step)
        is_write = lambda operation: "index_copy_" in str(operation.func) and operation.args[0].is_floating_point()  # noqa: E731
        recording.operations = [operation for operation in recording.operations if not is_write(operation)]
        return recording

    model = windowed_model()
    expected = sampler_of(model).sample(REQUESTS, DECODING)
    recordings = record_in_place_of_graphs(monkeypatch, record_without_the_cache_writes)
    sampler = sampler_of(model)
    with pytest.warns(UserWarning, match="other tokens than the eager step"):
        assert_same(sampler.sample(REQUESTS, DECODING), expected)
    assert_same(sampler.sample(REQUESTS, DECODING), expected)
    assert len(recordings) == 1


def test_graphs_can_be_turned_off(monkeypatch):
    recordings = record_in_place_of_graphs(monkeypatch)
    assert flat(sampler_of(windowed_model(), cuda_graphs=False).sample(REQUESTS[:1], DECODING))
    assert not recordings


def check_the_tuned_path(device):
    """Packed gpt-oss through every kernel and the fused layers, against stock transformers; then captured."""
    model, oracle = map(adapted, packed(tiny_model("gpt_oss", num_key_value_heads=2)))
    requests, decoding = requests_of((2, 15), (2, 1)), Decoding(7, frozenset(range(0, VOCABULARY, 20)), 0.9, True)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("error", "The fast path")
        patch.setattr(sampler_module, "_STEPS_AT_ONCE", {"cpu": 2, "other": 2})
        for module in ("cache", "policy", "prefill", "runner"):  # small pages, since the interpreter is slow
            patch.setattr(f"lora_bridge.sampling.{module}.PAGE_SIZE", 4)
        eager = sampler_of(model.to(device), batch_size=2, cuda_graphs=False)
        assert_sampled_from(oracle, requests[1:], eager.sample(requests[1:], decoding), 0.9)
        expected = sample_with_an_update(eager, model, requests, decoding, update_after=2)
        lengths = [len(completion.token_ids) for completion in flat(expected)]
        assert min(lengths[:2]) < 6 < max(lengths)  # one ends early and makes room, and one passes a page
        if device == "cpu":
            record_in_place_of_graphs(patch)
        sampler = sampler_of(model, batch_size=2)
        assert_same(sample_with_an_update(sampler, model, requests, decoding, update_after=2), expected)
        assert sampler.uses_graphs
        assert sampler._policy._can_fuse


@pytest.mark.slow
@needs_triton
def test_the_tuned_path_replays_in_the_interpreter():
    INTERPRETER.run(check_the_tuned_path, "cpu")


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_the_tuned_path_replays_on_a_gpu(device):
    check_the_tuned_path(device)


@pytest.mark.filterwarnings("error:The fast path")
@pytest.mark.parametrize("device", DEVICES)
def test_packed_experts_sample_the_right_policy_in_bf16(device):
    """The interpreter has no bf16, so only a GPU takes the kernels here."""
    model, stock = packed(tiny_model("gpt_oss").bfloat16())
    sampler = sampler_of(adapted(model).to(device), batch_size=12)
    groups, oracle = sampler.sample(REQUESTS, Decoding(40, DECODING.stop_token_ids)), adapted(stock.float())
    expected = torch.cat([plain_logprobs(oracle, sample) for sample in as_samples(REQUESTS, groups)]).detach()
    # The median, since rounding flips some experts.
    assert np.median(np.abs(np.concatenate([c.logprobs for c in flat(groups)]) - expected.numpy())) < 0.03
    assert sampler.uses_graphs == (device == "cuda")
