"""The one training loop, for every task and engine."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from lora_bridge.console import StepProgress, log
from lora_bridge.distributed import Coordinator
from lora_bridge.engines.base import Engine
from lora_bridge.errors import Interrupted, UserError
from lora_bridge.recipe.schema import Recipe, TrainSection
from lora_bridge.run_dir.metrics import MetricsLog
from lora_bridge.run_dir.state import Checkpointer
from lora_bridge.tasks.protocol import Task
from lora_bridge.trainer.signals import StopRequest
from lora_bridge.trainer.stalls import StallWatch

_STABILITY_ADVICE = (
    "Lower train.lr, or set model.dtype=float32. If the adapter has diverged, also delete the newest checkpoint."
)


def learning_rate(train: TrainSection, step: int) -> float:
    """Returns the learning rate of `step`, counted from 1.

    Warm-up ends on the full rate, and decay reaches `min_lr` just after the last step.
    """
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    progress = (step - 1 - train.warmup_steps) / (train.steps - train.warmup_steps)
    remaining = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    floor = min(train.min_lr, train.lr)
    return floor + (train.lr - floor) * remaining[train.schedule]


def step_seed(seed: int, step: int) -> int:
    """Returns the seed of one step. It depends on nothing else, so a checkpoint need hold no random state."""
    # Hashed, since Megatron adds each rank's number, and one step's second rank would repeat the next step's first.
    return int(np.random.SeedSequence([seed, step]).generate_state(1)[0])


class TrainingLoop:
    """Runs a task's steps, and evaluates, logs, saves and stops between them."""

    def __init__(
        self, recipe: Recipe, task: Task, engine: Engine, checkpoints: Checkpointer, ranks: Coordinator
    ) -> None:
        self.settings = recipe.train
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
        settings = self.settings
        first_step = self.step + 1
        with self.log:
            self.ranks.on_first(lambda: self.log.start_trackers(first_step))
            initial = self._evaluate("before training") if first_step == 1 else {}
            with (
                StopRequest(announce=self.ranks.world.is_first) as stop,
                StepProgress(first_step, settings.steps) as progress,
            ):
                self.task.interrupt_on(lambda: stop.signal_number)
                for step in range(first_step, settings.steps + 1):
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
        return 0

    def _train(self, step: int) -> dict[str, float]:
        self.engine.seed(step_seed(self.settings.seed, step))
        lr = learning_rate(self.settings, step)
        start = time.perf_counter()
        with self._saving_on_user_error():
            result = self.task.train_step(step, lr)
        seconds = time.perf_counter() - start
        metrics = {"step": step, **result.metrics, "lr": lr, "step_seconds": seconds}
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
        is_last = step == settings.steps
        has_failed = step - self.last_good_step >= settings.max_skipped_steps or (is_last and not self.last_good_step)
        is_due = is_last or (settings.eval_every and step % settings.eval_every == 0)
        # A launcher allows little time between its signal and its kill, so saving comes before evaluating.
        evaluates = is_due and not has_failed and (is_last or not self.ranks.largest(stop.signal_number))
        try:
            with self._saving_on_user_error(unlogged=metrics):
                metrics |= self._evaluate(f"after step {step}") if evaluates else {}
        except Interrupted:
            _log_if_possible(f"The evaluation after step {step} is left out, so that the run can save now.")
        self.ranks.on_first(lambda: self.log.write(metrics))

        if has_failed:
            self._save_progress()
            raise UserError(
                f"The loss or gradient was not finite in steps {self.last_good_step + 1} to {step}, so the run has "
                f"stopped. None of that reached the adapter. {self._describe_newest()}\n{_STABILITY_ADVICE} "
                "If a few rows are the cause, raise train.max_skipped_steps."
            )
        signal_number = 0 if is_last else self.ranks.largest(stop.signal_number)
        if is_last:
            self.checkpoints.save(step, self.last_good_step)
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
            self.checkpoints.save(self.step, self.last_good_step)

    @contextmanager
    def _saving_on_user_error(self, unlogged: dict[str, float] | None = None) -> Iterator[None]:
        """Saves a checkpoint if the block raises UserError, as when a rollout server dies, and then raises it again.

        A task raises that error before any update, so the adapter is as the last whole step left it.
        """
        try:
            yield
        except UserError as error:
            if not self.ranks.all_failed():
                raise
            try:
                if unlogged is not None:
                    self.ranks.on_first(lambda: self.log.write(unlogged))
                self._save_progress()
            except UserError as second_error:
                raise UserError(f"{error}\n{second_error}") from None
            raise UserError(f"{error}\n{self._describe_newest()}") from None

    def _describe_newest(self) -> str:
        step = self.checkpoints.step
        return f"The newest checkpoint is of step {step}." if step else "There is nothing to save yet."

    def _evaluate(self, when: str) -> dict[str, float]:
        metrics = self.task.evaluate()
        if metrics:
            shown = "  ".join(f"{name.removeprefix('eval_')} {value:.4f}" for name, value in metrics.items())
            _log_if_possible(f"Held out, {when}: {shown}")
        return metrics


def _log_if_possible(text: str) -> None:
    """Logs `text`, ignoring a write error: Ctrl-C may have ended the pipe's reader, and the run must still save."""
    with suppress(OSError):
        log(text)
