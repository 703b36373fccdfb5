"""Tiny policies to sample from, and the plain transformers models that compute the same."""

import numpy as np
import torch

from lora_bridge import LoraSpec, inject
from lora_bridge.data.sample import Sample
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.protocol import EngineSettings
from lora_bridge.sampling.protocol import Request
from tests.tiny_models import VOCABULARY, randomise_b, tiny_model

SPEC = LoraSpec(rank=3, alpha=6)
# A tenth of the vocabulary, so that a random model's rows end at many different times.
STOP_TOKENS = frozenset(range(0, VOCABULARY, 10))


def adapted(model, spec=SPEC):
    randomise_b(inject(model, spec))
    return model


def tiny_engine(family, spec=SPEC, **settings):
    return TransformersEngine(tiny_model(family), lambda chunks: adapted(chunks[0], spec), EngineSettings(**settings))


def requests_of(lengths=(1, 4, 5, 6, 15), group_sizes=(3, 1, 4, 2, 3), start=()):
    """The default lengths lie on both sides of the tiny gpt-oss's window of 5."""
    random = np.random.default_rng(0)
    return [
        Request(np.array([*start, *random.integers(VOCABULARY, size=length)]), range(100 * index, 100 * index + size))
        for index, (length, size) in enumerate(zip(lengths, group_sizes, strict=True))
    ]


def as_samples(requests, groups):
    samples = []
    for request, group in zip(requests, groups, strict=True):
        for completion in group:
            token_ids = np.concatenate([request.token_ids, completion.token_ids])
            samples.append(Sample(token_ids, np.arange(len(token_ids)) >= len(request.token_ids), completion.routes))
    return samples


def full_logits(model, sample):
    """The logits behind each supervised token, from the model's own uncached forward."""
    return model(input_ids=torch.from_numpy(sample.token_ids)[None]).logits[0, :-1][sample.supervised[1:]]
