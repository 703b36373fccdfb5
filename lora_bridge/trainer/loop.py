"""The one training loop, for every task and engine."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import numpy as np

from lora_bridge.console import StepProgress, log
from lora_bridge.coordinator import Coordinator
from lora_bridge.engines.base import Engine
from lora_bridge.errors import Interrupted, UserError
from lora_bridge.planning.out_of_memory import explain_out_of_memory
from lora_bridge.recipe.schema import Recipe
from lora_bridge.run_dir.best import after_evaluation, publish_best, stop_reason
from lora_bridge.run_dir.manifest import BestResult
from lora_bridge.run_dir.metrics import MetricsLog
from lora_bridge.run_dir.state import Checkpointer
from lora_bridge.tasks import task_of
from lora_bridge.tasks.protocol import Task
from lora_bridge.trainer.schedule import Schedule
from lora_bridge.trainer.signals import StopRequest
from lora_bridge.trainer.stalls import StallWatch

_STABILITY_ADVICE = (
    "Lower train.lr, or set model.dtype=float32. If the adapter has diverged, also delete the newest checkpoint."
)


def step_seed(seed: int, step: int) -> int:
    """Returns the seed of one step. It depends on nothing else, so a checkpoint need hold no random state."""
    # Hashed, since Megatron adds each rank's number, and one step's second rank would repeat the next step's first.
    return int(np.random.SeedSequence([seed, step]).generate_state(1)[0])


class TrainingLoop:
    """Runs a task's steps, and evaluates, logs, saves and stops between them."""

    def __init__(
        self,
        recipe: Recipe,
        task: Task,
        engine: Engine,
        checkpoints: Checkpointer,
        ranks: Coordinator,
        schedule: Schedule,
        best: BestResult | None,
    ) -> None:
        self.recipe = recipe
        self.settings = recipe.train
        self.schedule = schedule
        self.best = best
        self.task = task
        self.engine = engine
        self.checkpoints = checkpoints
        self.ranks = ranks
        self.log = MetricsLog(recipe)
        self.stalls = StallWatch(recipe)
        self.step = checkpoints.step  # the last step that is done
        self.last_good_step = checkpoints.last_good_step  # the last that was not skipped

    def run(self) -> int:
        """Trains on from the newest checkpoint, and ends with one. Returns the signal that stopped it early, or 0."""
        first_step = self.step + 1
        with self.log:
            self.ranks.on_first(lambda: self.log.start_trackers(first_step))
            initial = self._evaluate("before training") if first_step == 1 else {}
            if self._owes_evaluation():
                self._evaluate_checkpoint()
            with (
                StopRequest(announce=self.ranks.world.is_first) as stop,
                StepProgress(first_step, self.schedule.steps) as progress,
            ):
                self.task.interrupt_on(lambda: stop.signal_number)
                while not self._is_finished():
                    step = self.step + 1
                    try:
                        metrics = self._train(step)
                    except Interrupted as interruption:
                        return self._stop(interruption.signal_number)
                    with suppress(OSError):  # Ctrl-C also ends a `tee` that we print to, and the save is still to come.
                        progress.update(metrics)
                    if warning := self.stalls.warning_after(step, metrics):
                        _log_if_possible(warning)
                    if step == 1:
                        metrics |= {f"initial_{name}": value for name, value in initial.items()}
                    if signal_number := self._finish_step(step, metrics, stop):
                        return signal_number
        self.task.finish()
        return 0

    def _is_finished(self) -> bool:
        return self.step == self.schedule.steps or stop_reason(self.best, self.checkpoints.run.settings) is not None

    def _owes_evaluation(self) -> bool:
        """Returns whether the run was stopped between a step and an evaluation on which the best result depends."""
        if not (self.step and self.settings.watches_held_out and self.schedule.evaluates(self.step)):
            return False
        return self.best is None or self.best.last_evaluated < self.step

    def _evaluate_checkpoint(self) -> None:
        metrics = self._evaluate_step()
        self.ranks.on_first(lambda: self.log.amend(self.step, metrics))
        self.checkpoints.amend(self.best)
        self._publish_if_best()

    def _train(self, step: int) -> dict[str, float]:
        self.engine.seed(step_seed(self.settings.seed, step))
        lr = self.schedule.learning_rate(step)
        start = time.perf_counter()
        with self._saving_on_user_error():
            result = self.task.train_step(step, lr)
        seconds = time.perf_counter() - start
        metrics = {"step": step, **result.metrics, "lr": lr, "step_seconds": seconds}
        metrics |= {"epoch": self.schedule.epoch(step), **self.task.source_shares(step)}
        metrics["tokens_per_second"] = result.num_processed / seconds
        if not math.isfinite(metrics["grad_norm"]):
            metrics["skipped"] = True
            _log_if_possible(f"Step {step} is skipped: its loss or gradient is not finite, and is not applied.")
        elif not math.isfinite(metrics["loss"]):  # The engine goes by the gradient, and has applied this one.
            raise UserError(f"The loss of step {step} is not finite. {self._describe_newest()}\n{_STABILITY_ADVICE}")
        else:
            self.last_good_step = step
        self.step = step
        return metrics

    def _finish_step(self, step: int, metrics: dict[str, float], stop: StopRequest) -> int:
        """Evaluates, logs and saves as due. Returns the signal to stop for, or 0."""
        settings = self.settings
        is_last = step == self.schedule.steps
        has_failed = step - self.last_good_step >= settings.max_skipped_steps or (is_last and not self.last_good_step)
        is_due = self.schedule.evaluates(step)
        # A launcher allows little time between its signal and its kill, so saving comes before evaluating.
        evaluates = is_due and not has_failed and (is_last or not self.ranks.largest(stop.signal_number))
        is_interrupted = False
        try:
            with self._saving_on_user_error(unlogged=metrics):
                metrics |= self._evaluate_step() if evaluates else {}
        except Interrupted:
            is_interrupted = True
            _log_if_possible(f"The evaluation after step {step} is left out, so that the run can save now.")
        self.ranks.on_first(lambda: self.log.write(metrics))

        if has_failed:
            self._save_progress()
            raise UserError(
                f"The loss or gradient was not finite in steps {self.last_good_step + 1} to {step}, so the run has "
                f"stopped. None of that reached the adapter. {self._describe_newest()}\n{_STABILITY_ADVICE} "
                "If a few rows are the cause, raise train.max_skipped_steps."
            )
        is_finished = self._is_finished() and not (is_interrupted and settings.watches_held_out)
        signal_number = 0 if is_finished else self.ranks.largest(stop.signal_number)
        if is_finished or self._keeps_this_step():
            self.checkpoints.save(step, self.last_good_step, self.best)
            self._publish_if_best()
        elif step % settings.save_every == 0:
            self._save_progress()
        return self._stop(signal_number) if signal_number else 0

    def _stop(self, signal_number: int) -> int:
        """Saves the last whole step, and returns the signal."""
        self._save_progress()
        _log_if_possible(f"Stopped. {self._describe_newest()} The same command continues the run.")
        return signal_number

    def _save_progress(self) -> None:
        # Skipped steps are no progress. Saving them again and again would push out the checkpoints from before.
        if self.last_good_step > self.checkpoints.step:
            self.checkpoints.save(self.step, self.last_good_step, self.best)

    def _keeps_this_step(self) -> bool:
        return self.settings.keeps_best and self.best is not None and self.best.step == self.step

    def _publish_if_best(self) -> None:
        if (best := self.best) and self._keeps_this_step():
            self.ranks.on_first(lambda: publish_best(Path(self.recipe.output_dir), best))

    @contextmanager
    def _saving_on_user_error(self, unlogged: dict[str, float] | None = None) -> Iterator[None]:
        """Saves a checkpoint if the block raises UserError or runs out of memory, and then raises a UserError.

        That needs every rank to have failed, and before any update, so that the adapter is as a whole step left it.
        """
        version = self.engine.version()
        try:
            with self._explain_out_of_memory():
                yield
        except UserError as error:
            if self.engine.version() != version or not self.ranks.all_failed():
                raise UserError(f"{error}\n{self._describe_newest()}") from None
            try:
                if unlogged is not None:
                    self.ranks.on_first(lambda: self.log.write(unlogged))
                with self._explain_out_of_memory():
                    self._save_progress()
            except UserError as second_error:
                raise UserError(f"{error}\n{second_error}") from None
            raise UserError(f"{error}\n{self._describe_newest()}") from None

    def _explain_out_of_memory(self) -> AbstractContextManager[None]:
        return explain_out_of_memory(self.recipe, task_of(self.recipe).rollout_backend(self.recipe), loading=False)

    def _describe_newest(self) -> str:
        step = self.checkpoints.step
        return f"The newest checkpoint is of step {step}." if step else "There is nothing to save yet."

    def _evaluate_step(self) -> dict[str, float]:
        """Evaluates the adapter as the last step left it, and holds the result against the best so far."""
        metrics = self._evaluate(f"after step {self.step}")
        if self.settings.watches_held_out:
            task = task_of(self.recipe)
            # Ranks that differed in the last bit would disagree on when to save and stop.
            value = self.ranks.on_first(lambda: metrics.get(task.best_metric, math.nan))
            self.best = after_evaluation(
                self.best, self.step, task.best_metric, value, higher_is_better=task.higher_is_better
            )
        return metrics

    def _evaluate(self, when: str) -> dict[str, float]:
        self.task.steps_done = self.step
        metrics = self.task.evaluate()
        if metrics:
            _log_if_possible(f"Held out, {when}: {describe_held_out(metrics)}")
        return metrics


def describe_held_out(metrics: dict[str, float]) -> str:
    """Returns held-out metrics as text: those of all rows, and then a line for each source of a mixture."""
    by_source: dict[str, list[str]] = {}
    for key, value in metrics.items():
        name, _, source = key.removeprefix("eval_").partition("/")
        by_source.setdefault(f"{source}: " if source else "", []).append(f"{name} {value:.4f}")
    return "\n  ".join(heading + "  ".join(values) for heading, values in by_source.items())


def _log_if_possible(text: str) -> None:
    """Logs `text`, ignoring a write error: Ctrl-C may have ended the pipe's reader, and the run must still save."""
    with suppress(OSError):
        log(text)
