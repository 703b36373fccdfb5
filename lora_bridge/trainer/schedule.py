"""Turns a recipe's epochs and fractions into steps, once the size of the data is known."""

import math
from fractions import Fraction

from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import MAX_STEPS, TrainSection


class Schedule:
    """Says how many steps a run has, and gives each one's epoch, learning rate and whether it is evaluated."""

    def __init__(self, train: TrainSection, rows_per_epoch: int) -> None:
        self._train = train
        self._steps_per_epoch = Fraction(rows_per_epoch, train.batch_size)
        self.steps = train.num_steps(rows_per_epoch)
        if self.steps > MAX_STEPS:
            raise UserError(f"train.epochs makes {self.steps:,} steps, and the limit is {MAX_STEPS:,}. Lower it.")
        warmup = Fraction(str(train.warmup_steps))
        self.warmup_steps = math.ceil(warmup * self.steps if warmup < 1 else warmup)

    def epoch(self, step: int) -> float:
        """Returns how many epochs are done after `step`."""
        return float(step / self._steps_per_epoch)

    def learning_rate(self, step: int) -> float:
        """Returns the learning rate of `step`, counted from 1.

        Warm-up ends on the full rate, and decay reaches `min_lr` just after the last step.
        """
        train = self._train
        if step <= self.warmup_steps:
            return train.lr * step / self.warmup_steps
        progress = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        remaining = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        floor = min(train.min_lr, train.lr)
        return floor + (train.lr - floor) * remaining[train.schedule]

    def evaluates(self, step: int) -> bool:
        """Returns whether an evaluation is due after `step`."""
        train = self._train
        if step == self.steps:
            return True
        if train.eval_every:
            return step % train.eval_every == 0
        ends_epoch = step // self._steps_per_epoch > (step - 1) // self._steps_per_epoch
        return ends_epoch and (train.epochs is not None or train.watches_held_out)

    def summary(self) -> str:
        """Returns the lines that a run prints about its length, with a warning of each setting that it defeats."""
        train = self._train
        steps_per_epoch = f"{float(self._steps_per_epoch):,.2f}".rstrip("0").rstrip(".")
        rows = "1 row" if train.batch_size == 1 else f"{train.batch_size:,} rows"
        length = f"1 step of {rows} makes" if self.steps == 1 else f"{self.steps:,} steps of {rows} make"
        unit = "step" if steps_per_epoch == "1" else "steps"
        lines = [f"{length} {self.epoch(self.steps):,.2f} epochs, at {steps_per_epoch} {unit} per epoch."]
        if train.epochs and self.warmup_steps > self.steps:
            lines.append(
                f"warning: The run ends before its {self.warmup_steps:,} steps of warm-up do. "
                "Give train.warmup_steps as a fraction of the run, such as 0.1."
            )
        if train.watches_held_out and (train.eval_every or math.ceil(self._steps_per_epoch)) >= self.steps:
            lines.append(
                "warning: Only the last step is evaluated, so it will be the best. Set train.eval_every lower."
            )
        return "\n".join(lines)
