"""Fixed rollouts, tiny recipes, and an engine wrapper that keeps what each update was given."""

from dataclasses import replace

import numpy as np
import torch

from lora_bridge.data.sample import Sample
from lora_bridge.engines.protocol import Scoring
from lora_bridge.recipe.schema import Recipe
from lora_bridge.rehearsal.miniature import byte_tokenizer
from lora_bridge.tasks.grpo.learner import Episode, Learner
from lora_bridge.tasks.grpo.losses import group_advantages
from tests.engines.tiny_engines import gradients
from tests.tiny_models import VOCABULARY, tiny_model

MAX_NEW_TOKENS = 12
TEMPERATURE = 0.7
# The third group teaches nothing.
REWARDS = [[1.0, 0.0, 0.3, 0.0], [0.2, 0.9, 0.9, 0.4], [0.7, 0.7, 0.7, 0.7], [0.0, 0.0, 0.0, 1.0]]


def tiny_recipe(model="unused", output_dir="unused", **sections):
    values = {
        "model": {"path": str(model), "dtype": "float32"},
        "lora": {"rank": 3, "alpha": 6},
        "data": {"path": "generated:arithmetic"},
        "train": {"steps": 3, "batch_size": 2, "micro_batch_size": 3, "lr": 1e-2},
        "grpo": {"group_size": 3, "reward": "checksum"},
        "rollout": {"max_new_tokens": MAX_NEW_TOKENS, "temperature": TEMPERATURE},
    }
    values |= {name: values.get(name, {}) | changes for name, changes in sections.items()}
    return Recipe.model_validate({"task": "grpo", "output_dir": str(output_dir), **values})


def save_model(folder, family):
    """With many stop tokens that only the generation config lists, so that completions have unequal lengths."""
    model = tiny_model(family)
    model.generation_config.eos_token_id = list(range(11, VOCABULARY, 12))
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def fixed_groups(engine, *, scaled=True):
    """Prompts on both sides of the sliding window, a repeated completion, and a sampler well off the trainer."""
    random, groups = np.random.default_rng(0), []
    for rewards, prompt_length in zip(REWARDS, (4, 15, 6, 5), strict=True):
        prompt = random.integers(VOCABULARY, size=prompt_length)
        rows = [np.concatenate([prompt, random.integers(VOCABULARY, size=n)]) for n in random.integers(1, 13, size=3)]
        samples = [Sample(row, np.arange(len(row)) >= prompt_length) for row in (*rows, rows[0].copy())]
        advantages = group_advantages(rewards, scaled=scaled)
        groups.append([Episode(sample, None, advantage) for sample, advantage in zip(samples, advantages, strict=True)])
    episodes = [episode for group in groups for episode in group]
    scores = iter(engine.forward([episode.sample for episode in episodes], Scoring(TEMPERATURE)))

    def sampled(episode):
        noise = torch.from_numpy(random.normal(scale=0.6, size=episode.sample.num_supervised)).float()
        return replace(episode, sampler_logprobs=next(scores).logprobs + noise)

    return [[sampled(episode) for episode in group] for group in groups]


class Recorder:
    """Wraps a transformers engine. Each list has one entry per update."""

    def __init__(self, engine):
        self.engine, self.samples, self.values, self.gradients = engine, [], [], []

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def forward_backward(self, samples, loss, scoring):
        result = self.engine.forward_backward(samples, loss, scoring)
        self.samples.append(samples)
        self.values.append(self.engine.weights())
        self.gradients.append(gradients(self.engine.model))
        return result


def learn(engine, groups, lr=1e-2, **grpo):
    return Learner(tiny_recipe(grpo=grpo), engine).learn(groups, lr)
