"""The one training loop, for every task and engine."""

import time
from contextlib import ExitStack
from pathlib import Path

import torch

from lora_bridge.recipe.schema import Recipe
from lora_bridge.training.console import StepProgress, is_first_rank, say
from lora_bridge.training.metrics import MetricsLog
from lora_bridge.training.schedule import learning_rate
from lora_bridge.training.task import Task


def train(recipe: Recipe, task: Task) -> None:
    settings = recipe.train
    with ExitStack() as stack:
        log = stack.enter_context(MetricsLog(Path(recipe.output_dir), recipe.log)) if is_first_rank() else None
        initial = {f"initial_{name}": value for name, value in _evaluate(task, "before training").items()}
        progress = stack.enter_context(StepProgress(1, settings.steps))
        for step in range(1, settings.steps + 1):
            # Random state is a function of the step, so that a resumed run needs none saved.
            torch.manual_seed(settings.seed * 1_000_003 + step)
            lr, start = learning_rate(settings, step), time.perf_counter()
            result = task.train_step(step, lr)
            seconds = time.perf_counter() - start
            metrics = {"step": step, **result.metrics, "lr": lr, "step_seconds": seconds}
            metrics["tokens_per_second"] = result.num_processed / seconds
            progress.update(metrics)
            if step == 1:
                metrics |= initial
            if step == settings.steps or (settings.eval_every and step % settings.eval_every == 0):
                metrics |= _evaluate(task, f"after step {step}")
            if log is not None:
                log.write(metrics)


def _evaluate(task: Task, when: str) -> dict[str, float]:
    figures = task.evaluate()
    if figures:
        say(f"Held out, {when}: " + "  ".join(f"{name.removeprefix('eval_')} {x:.4f}" for name, x in figures.items()))
    return figures
