"""The start of a training run: the checks that need no heavy import, then the choice of engine, then the run."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_bridge.data.check import check_data
from lora_bridge.data.parts import find_parts
from lora_bridge.distributed import World, launch_rank
from lora_bridge.errors import UserError
from lora_bridge.planning.installation import prepare_megatron
from lora_bridge.recipe.schema import Recipe
from lora_bridge.run_dir.folder import ADAPTER_FOLDER, BEST_FOLDER
from lora_bridge.run_dir.metrics import check_trackers, read_metrics
from lora_bridge.run_dir.resume import check_output_dir
from lora_bridge.tasks import check_task_settings, task_of
from lora_bridge.trainer.overrides import load_with_overrides

if TYPE_CHECKING:
    from lora_bridge.engines.processes import EngineName


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns. `metrics` has the lines of metrics.jsonl, one for each step, those of earlier starts too.

    `adapter` is the folder of the trained adapter. It is None if a signal that the program handles stopped the run.
    `best_adapter` is the folder that `train.keep_best` writes, or None.
    """

    output_dir: Path
    adapter: Path | None
    metrics: list[dict[str, Any]]
    best_adapter: Path | None = None


def train(recipe: str | PathLike[str], overrides: Mapping[str, Any] | None = None) -> TrainResult:
    """Does what `lora-bridge train` does: trains a shipped recipe or a YAML file, or resumes its run.

    `overrides` maps dotted keys to values, such as {"train.steps": 10}. Under torchrun, every rank must call it.
    A mistake raises UserError. After Ctrl-C or SIGTERM it saves a checkpoint, and then lets the signal take effect.
    """
    resolved = load_with_overrides(recipe, overrides)
    _check_inputs(resolved)
    engine_name = _choose_engine(resolved)

    from lora_bridge.engines.processes import explain_lost_ranks, join_until_exit
    from lora_bridge.trainer.session import run_training

    join_until_exit(engine_name, resolved.parallel.timeout)
    with explain_lost_ranks(resolved.parallel.timeout):
        status = run_training(resolved, engine_name)
    if status:
        signal.raise_signal(status - 128)
    folder = Path(resolved.output_dir)
    metrics = World.current().on_first(lambda: read_metrics(folder))
    has_best = resolved.train.keeps_best and World.current().on_first((folder / BEST_FOLDER).is_dir)
    best = folder / BEST_FOLDER if has_best else None
    return TrainResult(folder, None if status else folder / ADAPTER_FOLDER, metrics, best)


def run_recipe(recipe: Recipe) -> int:
    """Trains `recipe` as a whole program, and returns its exit status."""
    _check_inputs(recipe)
    # This spares a refused run the imports. Only a whole program may do it: an error on one rank ends the launch, while
    # a caller of `train` may catch it and leave the ranks out of step. The run repeats the check on every rank.
    if launch_rank() == 0:
        check_output_dir(recipe)
    engine_name = _choose_engine(recipe)

    from lora_bridge.engines.processes import join_processes
    from lora_bridge.trainer.session import run_training

    with join_processes(engine_name, recipe.parallel.timeout):
        return run_training(recipe, engine_name)


def check_settings(recipe: Recipe) -> None:
    """Refuses settings that contradict each other, or that need a package that is not installed."""
    check_task_settings(recipe)
    check_trackers(recipe.log)


def _check_inputs(recipe: Recipe) -> None:
    check_settings(recipe)
    prepare_megatron(recipe)
    check_data(recipe.data, task_of(recipe).row_type(recipe))
    parts = find_parts(recipe.data) if recipe.train.watches_held_out else []
    if parts and not any(part.held_out or part.section.eval_rows for part in parts):
        keys = [
            f"train.{key}"
            for key in ("keep_best", "patience", "stop_at")
            if key in recipe.train.model_dump(exclude_defaults=True)
        ]
        raise UserError(
            f"{keys[0]} goes by the held-out result, and there are no held-out rows. "
            "Hold some out with data.eval_rows=100, or set data.eval_path or data.eval_split."
        )


def _choose_engine(recipe: Recipe) -> "EngineName":
    from lora_bridge.planning.engine_choice import choose_engine

    return choose_engine(recipe, rehearse=False, workload_of=task_of(recipe).workload).engine
