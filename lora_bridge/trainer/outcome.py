"""What a finished run shows: its curves, why it ended, where its adapters are, and the command to try next."""

import shlex
from pathlib import Path

from lora_bridge.console import log
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import Recipe
from lora_bridge.run_dir.best import stop_reason
from lora_bridge.run_dir.changes import recipe_settings
from lora_bridge.run_dir.curves import CURVES_FILE, write_curves
from lora_bridge.run_dir.folder import ADAPTER_FOLDER, BEST_FOLDER
from lora_bridge.run_dir.history import newest_checkpoint
from lora_bridge.run_dir.manifest import BestResult
from lora_bridge.run_dir.metrics import read_metrics
from lora_bridge.tasks import task_of
from lora_bridge.trainer.stalls import closing_warning


def draw_run(recipe: Recipe, best: BestResult | None) -> None:
    """Draws the run's curves if it can. The adapter is saved by now, so nothing here may fail the run."""
    folder = Path(recipe.output_dir)
    steps = read_metrics(folder)
    if not steps:
        return
    best_step = best.step if best and recipe.train.keeps_best else None
    try:
        write_curves(folder, steps, task_of(recipe).best_metric.removeprefix("eval_"), best_step)
    except ImportError:
        log("For a picture of the curves at the end of a run: pip install matplotlib")
    except (OSError, ValueError, UserError) as error:
        log(f"warning: The curves are not drawn: {error}")
    else:
        log(f"The curves are in {folder / CURVES_FILE}")


def report_outcome(recipe: Recipe) -> None:
    """Prints the closing lines from what is in `output_dir`, so a rerun of a finished run prints them too."""
    folder = Path(recipe.output_dir)
    steps = read_metrics(folder)
    last, _ = newest_checkpoint(folder, verify=False)
    best = last.manifest.best if last else None
    reason = stop_reason(best, recipe_settings(recipe))
    if last and reason and last.manifest.step != last.manifest.run.num_steps:
        log(f"Stopped early, after step {last.manifest.step}: {reason}.")
    adapter = folder / ADAPTER_FOLDER
    log(f"The adapter is in {adapter}")
    if best and recipe.train.keeps_best:
        adapter = folder / BEST_FOLDER
        log(f"The best one, of step {best.step} with {best.metric} {best.value:.4f}, is in {adapter}")
        _warn_if_no_gain(best, steps[0].get(f"initial_{best.metric}") if steps else None)
    log(f"To try it: lora-bridge chat {shlex.quote(str(adapter))}")
    if warning := closing_warning(recipe, steps):
        log(warning)


def _warn_if_no_gain(best: BestResult, initial: float | None) -> None:
    if initial is not None and (best.value <= initial if best.higher_is_better else best.value >= initial):
        log(f"warning: That is no better than before training, when {best.metric} was {initial:.4f}.")
