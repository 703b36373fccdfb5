"""A GRPO step: sample, grade, learn."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np
import torch

from lora_bridge.console import log
from lora_bridge.data.prompts import Prompt, load_prompt_data
from lora_bridge.distributed import World
from lora_bridge.engines.base import Engine
from lora_bridge.engines.huggingface.loading import load_skeleton
from lora_bridge.models.huggingface.routing import find_routers
from lora_bridge.recipe.schema import Recipe
from lora_bridge.sampling.protocol import SampleFunction
from lora_bridge.tasks.grpo.grading import Graded
from lora_bridge.tasks.grpo.learner import Episode, Learner
from lora_bridge.tasks.grpo.losses import group_advantages, overlong_penalty
from lora_bridge.tasks.grpo.reporting import answer_metrics, gap_warning, report_failures, sample_records
from lora_bridge.tasks.grpo.user_code import check_rows_serve, open_grader
from lora_bridge.tasks.model_limits import check_rows_fit
from lora_bridge.tasks.protocol import StepResult, Task, TaskContext
from lora_bridge.tasks.reference import add_reference
from lora_bridge.tasks.rollouts import Rollouts
from lora_bridge.tasks.stop_tokens import warn_of_untrained_stops


@dataclass(frozen=True)
class _StepGroups:
    """The groups of the step's own prompts, those sampled in place of flat ones, and the groups to train on."""

    first: list[list[Graded]]
    spare: list[list[Graded]]
    kept: list[list[Graded]]


class GrpoTask(Task[Prompt, Graded]):
    """Samples a group of episodes for each prompt, in the engine or on a server, and learns from their rewards."""

    engine: Engine
    learner: Learner

    def __init__(self, recipe: Recipe, context: TaskContext) -> None:
        grpo = recipe.grpo
        if grpo.routing_replay:
            find_routers(load_skeleton(context.source))  # Refuses a model that has none.
        with ExitStack() as stack:
            self._grader = open_grader(recipe, context, stack)
            self._rollouts = stack.enter_context(
                closing(Rollouts(recipe, context, lambda step: partial(self._collect, step)))
            )
            toolbox = self._grader.rules.toolbox
            data = load_prompt_data(recipe.data, context.tokenizer, toolbox.schemas if toolbox else None)
            super().__init__(recipe, context, data)
            check_rows_serve(self._grader.reward, self.data, has_environment=bool(grpo.environment))
            limit = "rollout.max_episode_tokens" if recipe.rollout.max_turns > 1 else "rollout.max_new_tokens"
            check_rows_fit(
                context, self.data.train, self.data.eval, max_new_tokens=recipe.rollout.most_tokens, limit=limit
            )
            self._resources = stack.pop_all()
        self.decoding = self._grader.rules.decoding
        if grpo.environment or any(":" in name for name in grpo.reward_names):  # Built-in rewards read only the label.
            self.fields_fingerprint = self.data.train.fields_fingerprint

    def connect(self) -> None:
        self._rollouts.connect(self.data, self.decoding)

    def interrupt_on(self, stop_signal: Callable[[], int]) -> None:
        self._rollouts.interrupt_on(stop_signal)

    def start(self, engine: Engine) -> None:
        self.saved_adapters = self._rollouts.start(engine)
        warn_of_untrained_stops(self.context, engine, self.context.stop_token_ids, any_will_do=True)
        if reference := add_reference(engine, self.recipe):
            self.saved_adapters += (reference,)
        self.engine = engine
        self.learner = Learner(self.recipe, engine, reference, self._rollouts.sampler_adapter)

    def train_step(self, step: int, lr: float) -> StepResult:
        start = time.perf_counter()
        version = self._rollouts.policy_version(step)
        with self._rollouts.of_step(step, is_last=step == self.num_steps) as groups:
            rollout_seconds = time.perf_counter() - start
            graded = [item for group in groups.first for item in group]
            sampled = groups.first + groups.spare
            self.context.log_samples(sample_records(step, version, sampled))
            report_failures([item for group in sampled for item in group], f"of step {step}")
            episodes = [self._episodes(group) for group in groups.kept]
            metrics = self.learner.learn(episodes, lr) | answer_metrics(graded, self.recipe)
        metrics["flat_groups"] = fmean(map(self._is_flat, groups.kept))
        if self.recipe.grpo.resample_flat_groups:
            metrics["resampled_groups"] = len(groups.spare)
        if self.recipe.rollout.max_staleness:
            metrics["policy_version"] = version
        metrics["rollout_seconds"] = rollout_seconds
        if warning := gap_warning(self.recipe, step, metrics["logprob_gap"]):
            log(warning)
        if step == 1 and self.recipe.rollout.max_turns == 1 and metrics.get("out_of_turns"):
            log("warning: The environment wants further turns, but rollout.max_turns=1 ends each episode. Raise it.")
        return StepResult(metrics, sum(len(episode.sample) for group in episodes for episode in group))

    def score_held_out(self, rows: Sequence[Prompt]) -> list[Graded]:
        """Grades one greedy episode of each held-out prompt."""
        greedy = replace(self._grader.rules, decoding=replace(self.decoding, temperature=0, record_routes=False))
        grader = replace(self._grader, rules=greedy, steps_done=self.steps_done, num_steps=self.num_steps)
        graded = [item for (item,) in self._rollouts.run(partial(grader.roll_out, list(rows), [[0]] * len(rows)))]
        report_failures(graded, "to the held-out prompts")
        return graded

    def held_out_metrics(self, scores: Sequence[Graded]) -> dict[str, float]:
        parts = [item.score.parts for item in scores if not item.score.error]
        if not parts:  # The reward failed on a whole source.
            return {}
        metrics = answer_metrics(scores, self.recipe)
        names = ("reward", "completion_length", "truncated", "turns", "tool_calls")
        return {
            # An answer is right by the weightiest of the parts that apply to it.
            "eval_accuracy": fmean(own[max(own, key=self._grader.weights.__getitem__)] >= 1 for own in parts),
            **{f"eval_{name}": metrics[name] for name in names if name in metrics},
        }

    def close(self) -> None:
        self._resources.close()

    def _collect(self, step: int, sample: SampleFunction, world: World) -> _StepGroups:
        """Samples and grades the step's groups and then, for a few rounds, new prompts in place of the flat groups."""
        grader = replace(self._grader, steps_done=step - 1, num_steps=self.num_steps)
        size = self.recipe.grpo.group_size

        def roll_out(prompts: list[Prompt], *key: int) -> list[list[Graded]]:
            seeds = np.random.SeedSequence([self.recipe.train.seed, step, *key]).generate_state(len(prompts) * size)
            return grader.roll_out(prompts, seeds.reshape(-1, size).tolist(), sample, world)

        first = roll_out(self.batch(step))
        kept = list(first)
        spare = []
        can_grade = any(item.reward is not None for group in first for item in group)
        for attempt in range(1, self.recipe.grpo.num_resampling_rounds * can_grade + 1):
            if not (flat := [index for index, group in enumerate(kept) if self._is_flat(group)]):
                break
            groups = roll_out(self.spare_rows(len(flat), step, attempt), attempt)
            spare += groups
            for index, group in zip(flat, groups, strict=True):
                if not self._is_flat(group):
                    kept[index] = group
        return _StepGroups(first, spare, kept)

    def _rewards(self, group: list[Graded]) -> list[float | None]:
        """Returns each episode's reward, less its penalty for coming near the limit on tokens."""
        return [
            None if item.reward is None else item.reward - overlong_penalty(item.transcript.num_tokens, self.recipe)
            for item in group
        ]

    def _is_flat(self, group: list[Graded]) -> bool:
        return not any(group_advantages(self._rewards(group), scaled=False))

    def _episodes(self, group: list[Graded]) -> list[Episode]:
        advantages = group_advantages(self._rewards(group), scaled=self.learner.objective.scales_advantages)
        episodes = []
        for item, advantage in zip(group, advantages, strict=True):
            transcript = item.transcript
            is_masked = item.reward is None or (transcript.truncated and self.recipe.grpo.mask_truncated)
            episodes.append(Episode(transcript.sample, torch.from_numpy(transcript.logprobs), advantage, is_masked))
        return episodes
