"""Small random models with awkward shapes: grouped queries, heads x head size != hidden, a short sliding window."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lora_bridge.adapters.transfer import assign_weights
from lora_bridge.data.sample import Sample
from lora_bridge.families import family_named
from lora_bridge.models.adapted import adapters_of, get_weights

VOCABULARY = 272
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 1,
    "pad_token_id": None,
}
# Each family here goes through all of tests/families. A line holds what its config needs beyond `_COMMON`.
FAMILIES = {
    # Square experts, where a transposed factor fits without complaint.
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32, "sliding_window": 5}
    | {"max_position_embeddings": 131072},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 6, "num_experts_per_tok": 3, "head_dim": 4, "logits_scaling": 2.0}
    | {
        "attention_multiplier": 0.3,
        "embedding_multiplier": 1.5,
        "residual_multiplier": 0.7,
        "tie_word_embeddings": True,
    },
    "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
    | {"shared_expert_intermediate_size": 16},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "head_dim": 4},
    "qwen2": {},
    "qwen3": {},
    "llama": {"tie_word_embeddings": True},
}
# The families whose experts export to both servers.
MOE_FAMILIES = [
    name for name in FAMILIES if family_named(name).vllm.moe_blocks and family_named(name).sglang.moe_blocks
]
DENSE_FAMILIES = [name for name, values in FAMILIES.items() if not family_named(name).num_experts(values)]


def tiny_model(family, **changes):
    """The same weights at every call. Biases, sinks and norms are random too, so that none can be dropped unseen."""
    config = AutoConfig.for_model(family, **{**_COMMON, **FAMILIES[family], **changes})
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            spread = 1.0 if "sinks" in name or ("embed" in name and not config.tie_word_embeddings) else 0.15
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * spread + ("norm" in name))
    return model.eval()


def randomise_b(model, seed=1):
    """Zero B hides every fault in A. The values depend on the names alone, so any layout gets the same."""
    weights = get_weights(model)
    generator = torch.Generator().manual_seed(seed)
    for name in sorted(weights):
        weights[name].b.normal_(std=0.05, generator=generator)
    assign_weights(adapters_of(model), weights)
    return weights


def ragged_samples(count, seed=0):
    """Unequal lengths on both sides of the sliding window, with unsupervised stretches."""
    random = np.random.default_rng(seed)
    samples = []
    for index in range(count):
        length = (4, 17, 6, 11, 5, 23)[index % 6]
        supervised = random.random(length) < 0.6
        supervised[0], supervised[-1 - index % 2] = False, True
        samples.append(Sample(random.integers(VOCABULARY, size=length), supervised))
    return samples


def plain_logprobs(model, sample):
    """The supervised tokens' log-probabilities from the model's own forward and full logits."""
    ids = torch.from_numpy(sample.token_ids).to(model.device)
    logprobs = model(input_ids=ids[None]).logits[0, :-1].float().log_softmax(1).gather(1, ids[1:, None]).squeeze(1)
    return logprobs[torch.from_numpy(sample.supervised[1:])]


def sft_loss(samples):
    num_tokens = sum(sample.num_supervised for sample in samples)
    return lambda _, logprobs: -logprobs.sum() / num_tokens


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def worst_error(actual, expected):
    """The largest relative error over the factors of two adapters."""
    assert actual.keys() == expected.keys()
    return max(relative_error(actual[name].factor(f), expected[name].factor(f)) for name in expected for f in "ab")
