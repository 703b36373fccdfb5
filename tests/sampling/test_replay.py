"""Training with the experts that the sampler chose."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lora_bridge import LoraSpec
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.protocol import EngineSettings
from lora_bridge.models import routing
from lora_bridge.models.huggingface.routing import find_routers
from lora_bridge.sampling.protocol import Decoding
from tests.engines.tiny_engines import adapted, joined, tiny_engine
from tests.sampling.policies import STOP_TOKENS, as_samples, packed, requests_of
from tests.tiny_models import MOE_FAMILIES, plain_logprobs, relative_error, tiny_model

WITH_ROUTER = LoraSpec(rank=3, alpha=6, targets=["all-linear", "router"])


def roll_out(engine):
    requests, decoding = requests_of(start=(9, 8)), Decoding(8, STOP_TOKENS, record_routes=True)
    groups = engine.sample(requests, decoding)
    return as_samples(requests, groups), np.concatenate([c.logprobs for group in groups for c in group])


def perturb_routers(model):
    generator = torch.Generator().manual_seed(0)
    for router, _ in find_routers(model):
        router.weight.data += 0.05 * torch.randn(router.weight.shape, generator=generator)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_replaying_a_models_own_routes_changes_nothing(family):
    engine = tiny_engine(family, micro_batch_size=5)
    samples, sampled = roll_out(engine)
    assert all(len(sample.routes) == len(sample) - 1 for sample in samples)
    np.testing.assert_allclose(joined(engine.forward(samples)), sampled, atol=2e-5)


def test_routes_are_recorded_and_replayed_on_packed_experts():
    model, stock = packed(tiny_model("gpt_oss"))
    engine = TransformersEngine(adapted(model), EngineSettings(micro_batch_size=5))
    samples, sampled = roll_out(engine)
    np.testing.assert_allclose(joined(engine.forward(samples)), sampled, atol=2e-5)
    oracle = adapted(stock)
    expected = torch.cat([plain_logprobs(oracle, sample) for sample in samples])
    np.testing.assert_allclose(sampled, expected.detach(), atol=2e-5)
    rerouted = [replace(sample, routes=(sample.routes + 1) % 4) for sample in samples]
    assert np.abs(joined(engine.forward(rerouted)).numpy() - sampled).max() > 0.05


def test_routers_are_wrapped_once_a_rollout(monkeypatch):
    engine, wrapped, wrap = tiny_engine("gpt_oss"), [], routing.wrapped_method
    monkeypatch.setattr(routing, "wrapped_method", lambda module, *rest: wrapped.append(module) or wrap(module, *rest))
    roll_out(engine)
    assert wrapped == [router for router, _ in find_routers(engine.model)]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_replay_holds_the_routes_and_keeps_the_gates_live(family, recompute, monkeypatch):
    engine = tiny_engine(family, WITH_ROUTER, micro_batch_size=5, recompute=recompute)
    oracle = adapted(tiny_model(family), WITH_ROUTER)
    samples, _ = roll_out(engine)
    # One prompt under two sets of routes, which must not be taken for one.
    samples.insert(1, replace(samples[0], routes=(samples[0].routes + 1) % 4))
    perturb_routers(engine.model)
    perturb_routers(oracle)
    free = joined(engine.forward([replace(sample, routes=None) for sample in samples]))
    replayed = joined(engine.forward_backward(samples, lambda _, logprobs: logprobs.sum()).scores)
    assert (free - replayed).abs().max() > 0.05

    expected = []
    for sample in samples:
        layers = iter(torch.from_numpy(sample.routes).long().unbind(1))
        monkeypatch.setattr(torch, "topk", lambda x, *_, it=layers, **__: (x.gather(1, chosen := next(it)), chosen))
        ids = torch.from_numpy(sample.token_ids)
        logprobs = oracle(input_ids=ids[None, :-1]).logits[0].log_softmax(1).gather(1, ids[1:, None])
        expected.append(logprobs[sample.supervised[1:], 0])
    torch.cat(expected).sum().backward()
    torch.testing.assert_close(replayed, torch.cat(expected).detach(), atol=2e-5, rtol=0)
    for name, parameter in engine.model.named_parameters():
        if parameter.requires_grad:  # the routers' adapters among them
            assert relative_error(parameter.grad, oracle.get_parameter(name).grad) < 1e-4
