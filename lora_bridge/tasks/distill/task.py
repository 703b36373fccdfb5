"""A distillation step: the student samples, the teacher scores those tokens, and the student moves towards it."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora_bridge.console import log
from lora_bridge.data.bare_prompts import BARE_PROMPT_ROWS, PromptIds
from lora_bridge.data.mixture import load_data
from lora_bridge.data.sample import Sample
from lora_bridge.distributed import World
from lora_bridge.engines.base import Engine
from lora_bridge.engines.protocol import Scoring, TokenScores
from lora_bridge.recipe.schema import Recipe
from lora_bridge.sampling.protocol import Completion, Decoding, Request, SampleFunction, as_sample
from lora_bridge.tasks.distill.losses import token_losses
from lora_bridge.tasks.distill.teachers import open_teacher
from lora_bridge.tasks.model_limits import check_rows_fit
from lora_bridge.tasks.protocol import StepResult, Task, TaskContext
from lora_bridge.tasks.rollouts import Rollouts
from lora_bridge.tasks.stop_tokens import warn_of_untrained_stops

# Held-out answers have the same seeds in every run and at every step, so that their results can be compared.
_HELD_OUT_SEED = (0, 0)
_MAX_LOGPROB_GAP = 0.05


class _Answer(NamedTuple):
    """A sampled answer after its prompt, with the log-probabilities that the sampler and the teacher give it."""

    sample: Sample
    sampler_logprobs: Tensor
    teacher_logprobs: Tensor
    truncated: bool

    @property
    def log_ratio(self) -> float:
        """An unbiased estimate of the KL divergence between the sampler's answers and the teacher's."""
        return float((self.sampler_logprobs.double() - self.teacher_logprobs).sum())


class DistillTask(Task[PromptIds, list[_Answer]]):
    """Lowers KL(student || teacher) at each token of the student's own answers, with one update a step."""

    engine: Engine

    def __init__(self, recipe: Recipe, context: TaskContext) -> None:
        self._teacher = open_teacher(recipe, context)
        super().__init__(recipe, context, load_data(BARE_PROMPT_ROWS, recipe.data, context.tokenizer))
        check_rows_fit(context, self.data.train, self.data.eval, max_new_tokens=recipe.rollout.max_new_tokens)
        self._decoding = Decoding(recipe.rollout.max_new_tokens, context.stop_token_ids)
        self._rollouts = Rollouts(
            recipe, context, lambda step: partial(self._sample, self.batch(step), (recipe.train.seed, step))
        )

    def connect(self) -> None:
        self._teacher.connect(self.data.longest + self._decoding.max_new_tokens)
        self._rollouts.connect(self.data, self._decoding)

    def interrupt_on(self, stop_signal: Callable[[], int]) -> None:
        self._teacher.stop_signal = stop_signal
        self._rollouts.interrupt_on(stop_signal)

    def start(self, engine: Engine) -> None:
        self.engine = engine
        self.saved_adapters = self._rollouts.start(engine)
        self._teacher.start(engine)
        warn_of_untrained_stops(self.context, engine, self.context.stop_token_ids, any_will_do=True)

    def train_step(self, step: int, lr: float) -> StepResult:
        start = time.perf_counter()
        with self._rollouts.of_step(step, is_last=step == self.num_steps) as groups:
            sampled = time.perf_counter()
            answers = self._with_teacher(self.batch(step), groups)
            seconds = {"rollout_seconds": sampled - start, "teacher_seconds": time.perf_counter() - sampled}
            self.context.log_samples([self._record(step, answer) for answer in answers[: len(groups[0])]])
            metrics = self._learn(answers, lr) | _answer_metrics(answers) | seconds
        if self.recipe.rollout.max_staleness:
            metrics["policy_version"] = self._rollouts.policy_version(step)
        if self.recipe.rollout.backend != "local" and metrics["logprob_gap"] > _MAX_LOGPROB_GAP:
            log(
                f"warning: At step {step} logprob_gap is {metrics['logprob_gap']:.3g}. Check that the rollout server "
                f"runs {self.recipe.model.path} and applies all of the adapter."
            )
        return StepResult(metrics, sum(len(answer.sample) for answer in answers))

    def score_held_out(self, rows: Sequence[PromptIds]) -> list[list[_Answer]]:
        prompts = list(rows)
        answers = self._with_teacher(prompts, self._rollouts.run(partial(self._sample, prompts, _HELD_OUT_SEED)))
        size = self.recipe.distill.answers_per_prompt
        return [answers[start : start + size] for start in range(0, len(answers), size)]

    def held_out_metrics(self, scores: Sequence[list[_Answer]]) -> dict[str, float]:
        metrics = _answer_metrics([answer for group in scores for answer in group])
        return {f"eval_{name}": value for name, value in metrics.items()}

    def close(self) -> None:
        self._rollouts.close()

    def _sample(
        self, prompts: list[PromptIds], seed: tuple[int, int], sample: SampleFunction, world: World
    ) -> list[list[Completion]]:
        size = self.recipe.distill.answers_per_prompt
        seeds = np.random.SeedSequence(seed).generate_state(len(prompts) * size).reshape(-1, size).tolist()
        return sample([Request(prompt, own) for prompt, own in zip(prompts, seeds, strict=True)], self._decoding)

    def _with_teacher(self, prompts: list[PromptIds], groups: list[list[Completion]]) -> list[_Answer]:
        """Has the teacher score each prompt's completions, and returns them all as one list."""
        sampled = [(as_sample(p, c), c) for p, group in zip(prompts, groups, strict=True) for c in group]
        scores = self._teacher.score([sample for sample, _ in sampled])
        return [
            _Answer(sample, torch.from_numpy(completion.logprobs), score, completion.truncated)
            for (sample, completion), score in zip(sampled, scores, strict=True)
        ]

    def _learn(self, answers: list[_Answer], lr: float) -> dict[str, float]:
        num_tokens = sum(answer.sample.num_supervised for answer in answers)

        def loss(index: int, logprobs: Tensor) -> Tensor:
            answer = answers[index]
            return token_losses(logprobs, answer.teacher_logprobs, answer.sampler_logprobs).sum() / num_tokens

        result = self.engine.forward_backward([answer.sample for answer in answers], loss, Scoring(entropy=True))
        gap = self._logprob_gap(answers, result.scores)
        entropy = float(torch.cat([score.entropy for score in result.scores]).double().mean())
        metrics = {"loss": result.loss, "tokens": num_tokens, "entropy": entropy, "logprob_gap": gap}
        return metrics | {"grad_norm": self.engine.optim_step(lr)}

    def _logprob_gap(self, answers: list[_Answer], scores: list[TokenScores]) -> float:
        """Returns the sampler's mean distance from the trainer. A stale one is compared with its own version."""
        if adapter := self._rollouts.sampler_adapter:
            answers = answers[:: self.recipe.distill.answers_per_prompt]
            scores = self.engine.forward([answer.sample for answer in answers], adapter=adapter)
        gaps = [score.logprobs - answer.sampler_logprobs for answer, score in zip(answers, scores, strict=True)]
        return float(torch.cat(gaps).abs().double().mean())

    def _record(self, step: int, answer: _Answer) -> dict[str, Any]:
        sample = answer.sample
        return {
            "step": step,
            "policy_version": self._rollouts.policy_version(step),
            "prompt": self.context.tokenizer.decode(sample.token_ids[~sample.supervised].tolist()),
            "completion": self.context.tokenizer.decode(sample.token_ids[sample.supervised].tolist()),
            "answer_kl": answer.log_ratio,
            "truncated": answer.truncated,
        }


def _answer_metrics(answers: Sequence[_Answer]) -> dict[str, float]:
    answer_kl = fmean(answer.log_ratio for answer in answers)
    length = fmean(answer.sample.num_supervised for answer in answers)
    return {
        "kl": answer_kl / length,
        "answer_kl": answer_kl,
        "completion_length": length,
        "truncated": fmean(answer.truncated for answer in answers),
    }
