"""A rehearsal on one transformers process has an oracle of its own, and fails when the product is broken."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest

from lora_bridge import adapters_disabled
from lora_bridge.adapters.adapter import Adapter
from lora_bridge.cli import main
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.sampling.sampler import LocalSampler
from tests.support.ranks import Ranks

own_process = Ranks(join=False, fresh=True)


def adapter_times_minus_three():
    forward = Adapter.forward

    def broken(adapter, x, output, groups=None):
        return output - 3 * (forward(adapter, x, output, groups) - output)

    return mock.patch.object(Adapter, "forward", broken)


def sampler_without_the_adapter():
    sample = TransformersEngine.sample

    def broken(engine, *args, **kwargs):
        engine._activate("default")
        with adapters_disabled(engine.model):
            return sample(engine, *args, **kwargs)

    return mock.patch.object(TransformersEngine, "sample", broken)


def sampler_that_is_never_greedy():
    """Its log-probabilities are right for the tokens that it draws."""
    sample = LocalSampler.sample

    def broken(sampler, requests, decoding):
        return sample(sampler, requests, replace(decoding, temperature=decoding.temperature or 1.0))

    return mock.patch.object(LocalSampler, "sample", broken)


def rehearse(fault, recipe, *overrides):
    with fault():
        return main(["train", "--recipe", recipe, "--rehearse", "engine=transformers", *overrides])


@pytest.mark.parametrize(
    ("fault", "recipe", "verdict"),
    [
        (adapter_times_minus_three, "gpt-oss-20b", "losses differ"),
        (sampler_without_the_adapter, "gpt-oss-20b", "sampled log-probabilities differ"),
        (sampler_that_is_never_greedy, "gpt-oss-20b-sft", "sampled log-probabilities differ"),
    ],
)
def test_a_fault_fails_the_rehearsal(fault, recipe, verdict, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert own_process.run(rehearse, fault, recipe) == [1]
    assert f"Rehearsal FAILED: {verdict}" in capsys.readouterr().out


def test_replayed_routes_and_a_router_adapter_pass(monkeypatch):
    """From the second update of a step, the sampler's routes are no longer those that the router would choose."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    overrides = ("grpo.routing_replay=true", "grpo.updates_per_rollout=2", "grpo.kl_coef=0.1", "train.lr=1e-2")
    assert own_process.run(rehearse, nullcontext, "gpt-oss-20b", "lora.targets=all-linear,router", *overrides) == [0]
