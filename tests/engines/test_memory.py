"""Offloaded activations and token chunks change no gradient, and real models fit the cards that the docs name."""

import pytest
import torch

from lora_bridge import LoraSpec
from lora_bridge.planning.plan import Plan
from lora_bridge.recipe import load_recipe
from lora_bridge.tasks import task_of
from tests.engines.tiny_engines import gradients, joined, tiny_engine
from tests.tiny_models import ragged_samples, relative_error, sft_loss, worst_error

LONG_SAMPLES = ["train.micro_batch_size=1", "train.offload_activations=true", "train.expert_chunk_tokens=16384"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {"recompute": True, "offload_activations": True, "expert_chunk_tokens": 7}),
        ("qwen3_moe", {"expert_chunk_tokens": 7}),
    ],
)
def test_the_gradients_are_the_same(family, settings):
    engines = [tiny_engine(family, micro_batch_size=2, eps=1e-5, **changes) for changes in (settings, {})]
    for step in range(3):
        samples = ragged_samples(4, seed=step)
        scores = [joined(engine.forward_backward(samples, sft_loss(samples)).scores) for engine in engines]
        assert relative_error(*scores) < 1e-6
        assert worst_error(*(gradients(engine.model) for engine in engines)) < 1e-4
        for engine in engines:
            engine.optim_step(1e-2)


def test_recomputed_chunks_drop_what_their_forward_pass_dropped(monkeypatch):
    def gradients_with(**settings):
        engine = tiny_engine("qwen3_moe", LoraSpec(rank=3, dropout=0.5), expert_chunk_tokens=7, **settings)
        samples = ragged_samples(2)
        torch.manual_seed(0)
        engine.forward_backward(samples, sft_loss(samples))
        return gradients(engine.model)

    recomputed = gradients_with(recompute=True, offload_activations=True)
    monkeypatch.setattr("lora_bridge.models.huggingface.chunking.checkpoint", lambda run, *args, **_: run(*args))
    assert worst_error(recomputed, gradients_with()) < 1e-5


def counted(recipe, num_tokens, **config_changes):
    pytest.importorskip("triton")
    from tests.sampling.counting import training_memory

    memory = training_memory(recipe, num_tokens, **config_changes)
    print(", ".join(f"{name} {value / 1e9:.2f} GB" for name, value in vars(memory).items()))
    return memory


@pytest.mark.slow
def test_qwen3_30b_in_nf4_trains_2048_tokens_within_23_gb():
    recipe = load_recipe("qwen3-30b-a3b-sft-24gb", [])
    memory = counted(recipe, 2048)
    assert memory.peak < 23e9
    estimate = Plan(recipe, task_of(recipe).workload, 1).memory
    assert (estimate.weights, estimate.adapter) == pytest.approx((memory.weights, memory.adapter_state), rel=1e-3)
    assert estimate.total == pytest.approx(memory.peak, rel=0.03)


@pytest.mark.slow
def test_gpt_oss_20b_trains_131072_tokens_within_40_gb():
    recipe = load_recipe("gpt-oss-20b-sft", [*LONG_SAMPLES, "data.max_length=131072"])
    memory = counted(recipe, 131_072)
    assert Plan(recipe, task_of(recipe).workload, 1).memory.total == pytest.approx(memory.peak, rel=0.15)
    assert 13e9 < memory.weights < memory.peak < 40e9
    assert memory.host == 24 * 131_072 * 2880 * 2  # each layer's input, in bf16
