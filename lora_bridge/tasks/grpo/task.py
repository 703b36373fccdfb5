"""A GRPO step: sample, grade, learn."""

import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.console import log
from lora_bridge.data.order import batch_indices
from lora_bridge.data.prompts import Prompt, load_prompt_data
from lora_bridge.data.sample import Sample
from lora_bridge.engines.huggingface.loading import load_skeleton
from lora_bridge.engines.protocol import Engine, ModelSource
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.routing import find_routers
from lora_bridge.recipe.schema import Recipe
from lora_bridge.rewards import load_reward
from lora_bridge.rollouts.server import ServerSampler
from lora_bridge.sampling.protocol import Decoding, Request, Sampler
from lora_bridge.tasks.grpo.advantages import group_advantages
from lora_bridge.tasks.grpo.checks import gap_warning
from lora_bridge.tasks.grpo.grading import Graded, grade, report_failures, write_samples
from lora_bridge.tasks.grpo.learner import Episode, Learner
from lora_bridge.tasks.protocol import StepResult
from lora_bridge.tasks.samplers import local_sampler, server_sampler

_ROWS_CHECKED_FOR_LABELS = 100


class GrpoTask:
    engine: Engine
    sampler: Sampler
    # The adapter that KL is measured against. None is the base model.
    reference: AdapterWeights | None = None
    _server: ServerSampler | None = None

    def __init__(self, recipe: Recipe, source: ModelSource, tokenizer: Any, stop_token_ids: Collection[int]) -> None:
        if recipe.grpo.routing_replay:
            find_routers(load_skeleton(source))  # refuses a model that has none
        self.recipe, self.source, self.tokenizer = recipe, source, tokenizer
        rollout = recipe.rollout
        self.decoding = Decoding(
            rollout.max_new_tokens, frozenset(stop_token_ids), rollout.temperature, recipe.grpo.routing_replay
        )
        with ExitStack() as stack:
            self.reward = load_reward(recipe.grpo.reward, timeout_seconds=recipe.grpo.reward_timeout)
            stack.callback(self.reward.close)
            if rollout.backend != "local":
                self.sampler = self._server = stack.enter_context(closing(server_sampler(recipe, source)))
            self.data = load_prompt_data(recipe.data, tokenizer)
            self._check_labels()
            self._resources = stack.pop_all()
        self.fingerprint = self.data.train.fingerprint
        log(f"Training prompts: {self.data.train.summary()}")
        if self.data.eval is not None:
            log(f"Held-out prompts: {self.data.eval.summary()}")

    def connect(self) -> None:
        if self._server is not None:
            self._server.connect()

    def start(self, engine: Engine) -> None:
        self.engine, self.learner = engine, Learner(self.recipe, engine)
        if self.recipe.lora.init_from:
            self.reference = engine.weights()
        if self.recipe.rollout.backend == "local":
            self.sampler = local_sampler(engine, self.source, self.recipe.rollout.batch_size)

    def train_step(self, step: int, lr: float) -> StepResult:
        train, rows, size = self.recipe.train, self.data.train, self.recipe.grpo.group_size
        indices = batch_indices(len(rows), train.batch_size, step, seed=train.seed, shuffle=self.recipe.data.shuffle)
        prompts = [rows[index] for index in indices]
        seeds = np.random.SeedSequence([train.seed, step]).generate_state(len(prompts) * size).reshape(-1, size)
        start = time.perf_counter()
        groups = self._roll_out(prompts, seeds.tolist(), self.decoding)
        rollout_seconds = time.perf_counter() - start
        graded = [item for group in groups for item in group]
        write_samples(Path(self.recipe.output_dir), step, groups)
        report_failures(graded, f"of step {step}")

        episodes = [self._episodes(prompt, group) for prompt, group in zip(prompts, groups, strict=True)]
        metrics = self.learner.learn(episodes, lr, self.reference) | _answer_figures(graded)
        metrics["flat_groups"] = fmean(not any(episode.advantage for episode in group) for group in episodes)
        metrics["rollout_seconds"] = rollout_seconds
        if warning := gap_warning(self.recipe, step, metrics["logprob_gap"]):
            log(warning)
        return StepResult(metrics, sum(len(episode.sample) for group in episodes for episode in group))

    def evaluate(self) -> dict[str, float]:
        """Grades one greedy answer to each held-out prompt."""
        if self.data.eval is None:
            return {}
        prompts, greedy = list(self.data.eval), replace(self.decoding, temperature=0, record_routes=False)
        graded = [item for (item,) in self._roll_out(prompts, [[0]] * len(prompts), greedy)]
        report_failures(graded, "to the held-out prompts")
        reward = self.recipe.grpo.reward
        main_part = reward if isinstance(reward, str) else max(reward, key=reward.__getitem__)
        figures = _answer_figures(graded)
        return {
            "eval_accuracy": fmean(item.score.parts[main_part] >= 1 for item in graded if not item.score.error),
            **{f"eval_{name}": figures[name] for name in ("reward", "completion_length", "truncated")},
        }

    def close(self) -> None:
        self._resources.close()

    def _roll_out(self, prompts: list[Prompt], seeds: list[list[int]], decoding: Decoding) -> list[list[Graded]]:
        # Every time, and not only after an update: a checkpoint may have been loaded, or the server restarted.
        self.sampler.update(self.engine.weights)
        requests = [Request(prompt.token_ids, own) for prompt, own in zip(prompts, seeds, strict=True)]
        return grade(self.reward, self.tokenizer, prompts, self.sampler.sample(requests, decoding))

    def _episodes(self, prompt: Prompt, group: list[Graded]) -> list[Episode]:
        advantages = group_advantages([item.reward for item in group], scaled=self.learner.objective.scales_advantages)
        episodes = []
        for item, advantage in zip(group, advantages, strict=True):
            completion = item.completion
            token_ids = np.concatenate([prompt.token_ids, completion.token_ids])
            sample = Sample(token_ids, np.arange(len(token_ids)) >= len(prompt.token_ids), completion.routes)
            is_masked = item.reward is None or (completion.truncated and self.recipe.grpo.mask_truncated)
            episodes.append(Episode(sample, torch.from_numpy(completion.logprobs), advantage, is_masked))
        return episodes

    def _check_labels(self) -> None:
        for name, rows in (("training", self.data.train), ("held-out", self.data.eval)):
            if self.reward.needs_label and rows and all(p.label is None for p in rows[:_ROWS_CHECKED_FOR_LABELS]):
                raise UserError(
                    f"grpo.reward needs labels, and the {name} rows have none. Name their column in data.columns.label."
                )


def _answer_figures(graded: Sequence[Graded]) -> dict[str, float]:
    scores = [item.score for item in graded if not item.score.error]
    lengths = [len(item.completion.token_ids) for item in graded]
    parts = scores[0].parts if len(scores[0].parts) > 1 else ()
    return {
        "reward": fmean(score.total for score in scores),
        **{f"reward/{part}": fmean(score.parts[part] for score in scores) for part in parts},
        "reward_errors": len(graded) - len(scores),
        "completion_length": fmean(lengths),
        "max_completion_length": max(lengths),
        "truncated": fmean(item.completion.truncated for item in graded),
    }
