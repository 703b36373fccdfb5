"""Tiny engines with a random adapter, and ways to look into them."""

import torch

from lora_bridge import LoraSpec, inject
from lora_bridge.adapters.transfer import collect_weights
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.protocol import EngineSettings
from lora_bridge.models.adapted import adapters_of
from tests.tiny_models import randomise_b, tiny_model

SPEC = LoraSpec(rank=3, alpha=6)


def adapted(model, spec=SPEC):
    randomise_b(inject(model, spec))
    return model


def tiny_engine(family, spec=SPEC, **settings):
    return TransformersEngine(adapted(tiny_model(family), spec), EngineSettings(**settings))


def gradients(model):
    """This process's gradients of the adapter that is in a transformers model."""
    return collect_weights(adapters_of(model), sharded=False, value_of=lambda p: p.grad)


def joined(scores):
    return torch.cat([score.logprobs for score in scores])


def full_logits(model, sample):
    """The logits behind each supervised token, from the model's own uncached forward."""
    return model(input_ids=torch.from_numpy(sample.token_ids)[None]).logits[0, :-1][sample.supervised[1:]]
