"""Tiny policies to sample from, and the plain transformers models that compute the same."""

import copy

import numpy as np
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lora_bridge.engines.huggingface.loading import output_head, prepare_model
from lora_bridge.models.huggingface.mxfp4 import pack_experts
from lora_bridge.models.huggingface.packed import use_patterns
from lora_bridge.sampling.protocol import Request, as_sample
from lora_bridge.sampling.sampler import LocalSampler
from tests.engines.tiny_engines import full_logits
from tests.tiny_models import VOCABULARY

# A tenth of the vocabulary, so that a random model's rows end at many different times.
STOP_TOKENS = frozenset(range(0, VOCABULARY, 10))


def packed(model):
    """Gives a gpt-oss random MXFP4 experts. Returns it, and a stock copy with the values that transformers decodes."""
    stock, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for ours, theirs in zip(model.model.layers, stock.model.layers, strict=True):
        for leaf in ("gate_up_proj", "down_proj"):
            num_experts, in_features, out_features = getattr(ours.mlp.experts, leaf).shape
            shape = (num_experts, out_features, in_features // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(121, 124, shape, dtype=torch.uint8, generator=generator)
            pack_experts(ours.mlp.experts, leaf, blocks, scales, model.dtype)
            getattr(theirs.mlp.experts, leaf).data = convert_moe_packed_tensors(blocks, scales, dtype=model.dtype).cpu()
    return model, stock


def sampler_of(model, batch_size=64, **options):
    prepare_model(model)
    use_patterns(model)
    return LocalSampler(model, output_head(model).logits, batch_size, **options)


def flat(groups):
    return [completion for group in groups for completion in group]


def tokens_of(groups):
    return [completion.token_ids.tolist() for completion in flat(groups)]


def assert_same(groups, expected):
    assert tokens_of(groups) == tokens_of(expected)
    for ours, theirs in zip(flat(groups), flat(expected), strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=2e-5)
        np.testing.assert_array_equal(ours.routes, theirs.routes)


@torch.no_grad()
def assert_sampled_from(oracle, requests, groups, temperature, atol=2e-5):
    """Checks the log-probabilities against the oracle's uncached forward."""
    for sample, completion in zip(as_samples(requests, groups), flat(groups), strict=True):
        logprobs = (full_logits(oracle, sample) / temperature).log_softmax(1)
        np.testing.assert_allclose(
            completion.logprobs, logprobs[np.arange(len(logprobs)), completion.token_ids], atol=atol
        )


def requests_of(lengths=(1, 4, 5, 6, 15), group_sizes=(3, 1, 4, 2, 3), start=()):
    """The default lengths lie on both sides of the tiny gpt-oss's window of 5."""
    random = np.random.default_rng(0)
    return [
        Request(np.array([*start, *random.integers(VOCABULARY, size=length)]), range(100 * index, 100 * index + size))
        for index, (length, size) in enumerate(zip(lengths, group_sizes, strict=True))
    ]


def as_samples(requests, groups):
    return [
        as_sample(r.token_ids, completion) for r, group in zip(requests, groups, strict=True) for completion in group
    ]
