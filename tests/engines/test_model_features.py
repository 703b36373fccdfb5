"""What packing could lose: windows that live only in a mask, RoPE by length, settings in `text_config`."""

import copy

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lora_bridge import LoraSpec
from lora_bridge.data.sample import Sample
from lora_bridge.engines.huggingface import engine as engine_module
from lora_bridge.engines.huggingface import loading
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.protocol import EngineSettings
from lora_bridge.models.huggingface import attention, packed
from lora_bridge.models.huggingface.rope import RopeByLength
from lora_bridge.sampling.protocol import Decoding, Request
from tests.engines.tiny_engines import adapted, gradients, joined
from tests.tiny_models import plain_logprobs, ragged_samples, worst_error

SHAPE = {"vocab_size": 272, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
SHAPE |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 7}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 10}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0]}
GEMMA4 = {
    "final_logit_softcapping": 3.0,
    "global_head_dim": 8,
    "vocab_size_per_layer_input": 272,
    "hidden_size_per_layer_input": 8,
}
MODELS = {
    "qwen2_moe": {**SHAPE, **MIXED, "use_sliding_window": True, "num_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 20, "shared_expert_intermediate_size": 16},
    "phimoe": {**SHAPE, "sliding_window": 7, "num_local_experts": 4, "router_jitter_noise": 0.0},
    "phi3": {
        **SHAPE,
        "rope_parameters": LONGROPE,
        "original_max_position_embeddings": 10,
        "max_position_embeddings": 64,
    },
    # Llama has no windows, whatever its config says.
    "llama": {**SHAPE, "sliding_window": 7, "max_position_embeddings": 10}
    | {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e2, "factor": 4.0}},
    "gemma4": {"text_config": SHAPE | MIXED | GEMMA4, "vision_config": None, "audio_config": None},
}


def build(family):
    config = AutoConfig.for_model(family, **copy.deepcopy(MODELS[family]))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.25 + ("norm" in name)
    model.tie_weights()
    return adapted(model, LoraSpec(rank=3, alpha=6, targets=["attention"]))


def alone(model, sample):
    """The model's own forward pass, as if it had seen no other sample."""
    model(input_ids=torch.ones(1, 1, dtype=torch.int64))
    return plain_logprobs(model, sample)


@pytest.mark.parametrize("family", MODELS)
def test_a_pack_has_the_loss_and_gradients_of_each_row_alone(family):
    engine, oracle = (
        TransformersEngine(build(family), EngineSettings(micro_batch_size=9, recompute=True)),
        build(family),
    )
    longest = ragged_samples(6)[5]
    # One prompt in samples on both sides of the RoPE threshold, which must not share its keys.
    samples = [*ragged_samples(6), *(Sample(longest.token_ids[:n], np.arange(n) > 3) for n in (10, 11, 20))]
    scores = engine.forward_backward(samples, lambda _, logprobs: logprobs.sum()).scores
    expected = torch.cat([alone(oracle, sample) for sample in samples])
    expected.sum().backward()
    torch.testing.assert_close(joined(scores), expected.detach(), atol=5e-5, rtol=0)
    assert worst_error(gradients(engine.model), gradients(oracle)) < 1e-4


@pytest.mark.parametrize("family", ["qwen2_moe", "phimoe", "phi3", "gemma4"])
@torch.no_grad()
def test_each_sampled_token_has_the_probability_that_the_model_gives_it_after_its_own_prefix(family):
    engine, oracle = TransformersEngine(build(family), EngineSettings(sampling_batch_size=5)), build(family)
    requests = [Request(np.arange(20, 20 + length), [length, 100 + length]) for length in (3, 9, 10, 14)]
    for request, group in zip(requests, engine.sample(requests, Decoding(5, frozenset())), strict=True):
        for completion in group:
            token_ids = torch.from_numpy(np.concatenate([request.token_ids, completion.token_ids]))
            ends = range(len(request.token_ids), len(token_ids))
            expected = [
                oracle(input_ids=token_ids[None, :end]).logits[0, -1].log_softmax(0)[token_ids[end]] for end in ends
            ]
            np.testing.assert_allclose(completion.logprobs, expected, atol=5e-5)


def ignore_windows(monkeypatch):
    for module in (attention, packed):
        monkeypatch.setattr(module, "read_windows", lambda model: None)


def ignore_lengths(monkeypatch):
    monkeypatch.setattr(RopeByLength, "effective_length", lambda rope, length: 1)


def ignore_the_cap(monkeypatch):
    output_head = loading.output_head
    monkeypatch.setattr(
        engine_module, "output_head", lambda model: type(output_head(model))(output_head(model).weight_VH)
    )


@pytest.mark.parametrize(
    ("family", "fault", "part"),
    [
        ("qwen2_moe", ignore_windows, "sliding windows"),
        ("phi3", ignore_lengths, "rotary embedding"),
        ("gemma4", ignore_the_cap, "output head"),
    ],
)
def test_the_start_up_check_names_the_part_that_differs_and_falls_back(family, fault, part, monkeypatch):
    fault(monkeypatch)
    model = build(family)
    if family == "qwen2_moe":
        model.config.sliding_window = 4096  # far longer than the check's rows
    monkeypatch.setattr(engine_module.PACKING, "_warned", set())
    oracle, samples = copy.deepcopy(model), ragged_samples(6)
    with pytest.warns(UserWarning, match="The fast path") as warned:
        engine = TransformersEngine(model, EngineSettings(micro_batch_size=4))
    assert part in str(warned[0].message)
    with torch.no_grad():
        expected = torch.cat([alone(oracle, sample) for sample in samples])
    torch.testing.assert_close(joined(engine.forward(samples)), expected, atol=5e-5, rtol=0)
    assert family != "qwen2_moe" or model.config.sliding_window == 4096
