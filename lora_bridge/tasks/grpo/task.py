"""A GRPO step: sample, grade, learn."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch

from lora_bridge.console import log
from lora_bridge.data.prompts import Prompt, load_prompt_data
from lora_bridge.engines.base import Engine
from lora_bridge.engines.huggingface.loading import load_skeleton
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.routing import find_routers
from lora_bridge.models.sites import AdapterInit
from lora_bridge.recipe.schema import Recipe
from lora_bridge.rewards import load_reward
from lora_bridge.rollouts.server import ServerSampler
from lora_bridge.sampling.protocol import Decoding, Request, as_sample
from lora_bridge.tasks.grpo.grading import Graded, grade, report_failures, sample_records
from lora_bridge.tasks.grpo.learner import Episode, Learner
from lora_bridge.tasks.grpo.losses import group_advantages
from lora_bridge.tasks.grpo.server import server_sampler
from lora_bridge.tasks.model_limits import check_rows_fit
from lora_bridge.tasks.protocol import StepResult, Task, TaskContext
from lora_bridge.tasks.stop_tokens import warn_of_untrained_stops

# After a warm start, KL is measured against this frozen copy of the initial adapter. Checkpoints use the name.
_REFERENCE = "reference"
_ROWS_CHECKED_FOR_LABELS = 100


class GrpoTask(Task[Prompt, Graded]):
    """Samples a group of answers to each prompt, in the engine or on a server, and learns from their rewards."""

    engine: Engine
    learner: Learner

    def __init__(self, recipe: Recipe, context: TaskContext) -> None:
        if recipe.grpo.routing_replay:
            find_routers(load_skeleton(context.source))  # Refuses a model that has none.
        rollout = recipe.rollout
        self.decoding = Decoding(
            rollout.max_new_tokens, context.stop_token_ids, rollout.temperature, recipe.grpo.routing_replay
        )
        self._server: ServerSampler | None = None
        with ExitStack() as stack:
            self.reward = load_reward(recipe.grpo.reward, timeout_seconds=recipe.grpo.reward_timeout)
            stack.callback(self.reward.close)
            if rollout.backend != "local":
                self._server = stack.enter_context(closing(server_sampler(recipe, context.source, context.world)))
            super().__init__(recipe, context, load_prompt_data(recipe.data, context.tokenizer))
            self._check_labels()
            check_rows_fit(context, self.data.train, self.data.eval, max_new_tokens=rollout.max_new_tokens)
            self._resources = stack.pop_all()
        parts = [recipe.grpo.reward] if isinstance(recipe.grpo.reward, str) else recipe.grpo.reward
        if any(":" in part for part in parts):  # The built-in rewards read only the label.
            self.fields_fingerprint = self.data.train.fields_fingerprint

    def connect(self) -> None:
        if self._server is not None:
            splits = [rows for rows in (self.data.train, self.data.eval) if rows]
            self._server.connect(max(int(rows.lengths().max()) for rows in splits), self.decoding)

    def interrupt_on(self, stop_signal: Callable[[], int]) -> None:
        if self._server is not None:
            self._server.stop_signal = stop_signal

    def start(self, engine: Engine) -> None:
        if self._server is None and (reason := engine.sampling_unsupported_reason()):
            raise UserError(f"{reason} Sample on a server: set rollout.backend to vllm or sglang, and rollout.url.")
        warn_of_untrained_stops(self.context, engine, self.context.stop_token_ids, any_will_do=True)
        reference = None
        if self.recipe.lora.init_from:
            reference = _REFERENCE
            engine.add_adapter(reference, AdapterInit.from_weights(engine.weights(), self.recipe.lora.backend))
            self.saved_adapters = (reference,)
        self.engine = engine
        self.learner = Learner(self.recipe, engine, reference)

    def train_step(self, step: int, lr: float) -> StepResult:
        train = self.recipe.train
        size = self.recipe.grpo.group_size
        prompts = self.batch(step)
        seeds = np.random.SeedSequence([train.seed, step]).generate_state(len(prompts) * size).reshape(-1, size)
        start = time.perf_counter()
        groups = self._roll_out(prompts, seeds.tolist(), self.decoding)
        rollout_seconds = time.perf_counter() - start
        graded = [item for group in groups for item in group]
        self.context.log_samples(sample_records(step, groups))
        report_failures(graded, f"of step {step}")

        episodes = [self._episodes(prompt, group) for prompt, group in zip(prompts, groups, strict=True)]
        metrics = self.learner.learn(episodes, lr) | _answer_metrics(graded)
        metrics["flat_groups"] = fmean(not any(episode.advantage for episode in group) for group in episodes)
        metrics["rollout_seconds"] = rollout_seconds
        if warning := _gap_warning(self.recipe, step, metrics["logprob_gap"]):
            log(warning)
        return StepResult(metrics, sum(len(episode.sample) for group in episodes for episode in group))

    def score_held_out(self, rows: Sequence[Prompt]) -> list[Graded]:
        """Grades one greedy answer to each held-out prompt."""
        prompts = list(rows)
        greedy = replace(self.decoding, temperature=0, record_routes=False)
        graded = [item for (item,) in self._roll_out(prompts, [[0]] * len(prompts), greedy)]
        report_failures(graded, "to the held-out prompts")
        return graded

    def held_out_metrics(self, scores: Sequence[Graded]) -> dict[str, float]:
        if all(item.score.error for item in scores):  # The reward failed on a whole source.
            return {}
        reward = self.recipe.grpo.reward
        main_part = reward if isinstance(reward, str) else max(reward, key=reward.__getitem__)
        metrics = _answer_metrics(scores)
        return {
            "eval_accuracy": fmean(item.score.parts[main_part] >= 1 for item in scores if not item.score.error),
            **{f"eval_{name}": metrics[name] for name in ("reward", "completion_length", "truncated")},
        }

    def close(self) -> None:
        self._resources.close()

    def _roll_out(self, prompts: list[Prompt], seeds: list[list[int]], decoding: Decoding) -> list[list[Graded]]:
        """Samples one completion for each of a prompt's seeds, and grades them."""
        requests = [Request(prompt.token_ids, own) for prompt, own in zip(prompts, seeds, strict=True)]
        if self._server is None:
            groups = self.engine.sample(requests, decoding)
        else:
            # Every time, and not only after an update: a checkpoint may have been loaded, or the server restarted.
            self._server.update(self.engine.weights)
            groups = self._server.sample(requests, decoding)
        return grade(self.reward, self.context.tokenizer, prompts, groups, self.context.world)

    def _episodes(self, prompt: Prompt, group: list[Graded]) -> list[Episode]:
        advantages = group_advantages([item.reward for item in group], scaled=self.learner.objective.scales_advantages)
        episodes = []
        for item, advantage in zip(group, advantages, strict=True):
            completion = item.completion
            sample = as_sample(prompt.token_ids, completion)
            is_masked = item.reward is None or (completion.truncated and self.recipe.grpo.mask_truncated)
            episodes.append(Episode(sample, torch.from_numpy(completion.logprobs), advantage, is_masked))
        return episodes

    def _check_labels(self) -> None:
        for kind, mixture in (("training", self.data.train), ("held-out", self.data.eval)):
            for source, rows in mixture.splits.items() if mixture and self.reward.needs_label else ():
                if all(prompt.label is None for prompt in rows[:_ROWS_CHECKED_FOR_LABELS]):
                    raise UserError(
                        f"grpo.reward needs labels, and the {kind} rows have none in {source}. "
                        "Name their column in data.columns.label."
                    )


def _answer_metrics(graded: Sequence[Graded]) -> dict[str, float]:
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


def _gap_warning(recipe: Recipe, step: int, gap: float) -> str | None:
    """Returns a warning if the sampler's log-probabilities are too far from the trainer's."""
    if gap <= recipe.grpo.max_logprob_gap:
        return None
    if recipe.rollout.backend == "local":
        advice = "On a mixture of experts, try grpo.routing_replay=true; otherwise model.dtype=float32."
    else:
        advice = f"Check that the server runs {recipe.model.path} and applies all of the adapter"
        is_raw = recipe.rollout.backend == "vllm" and recipe.rollout.temperature != 1
        advice += ", and that it has --logprobs-mode processed_logprobs." if is_raw else "."
    return (
        f"warning: At step {step} logprob_gap is {gap:.3g}, above grpo.max_logprob_gap={recipe.grpo.max_logprob_gap}: "
        f"the sampler seems to run another policy than the trainer. {advice}"
    )
