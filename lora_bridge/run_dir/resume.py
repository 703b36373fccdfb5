"""What an output_dir already holds, and whether a recipe may continue it. No torch."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import Recipe
from lora_bridge.run_dir.best import stop_reason
from lora_bridge.run_dir.changes import ALLOW_DATA_CHANGE, changed_settings, conflicts, data_change, recipe_settings
from lora_bridge.run_dir.folder import ADAPTER_FOLDER, claim_folder, finished_step, refuse_foreign_logs
from lora_bridge.run_dir.history import CHECKPOINTS_FOLDER, Checkpoint, newest_checkpoint
from lora_bridge.run_dir.manifest import BestResult, RunIdentity

_LENGTH_KEYS = ("train.steps", "train.epochs")


@dataclass(frozen=True)
class EarlierRun:
    """What an earlier start left in the folder.

    That is its newest whole checkpoint, the faults of any newer ones, and the step of its final adapter, or 0.
    """

    folder: Path
    checkpoint: Checkpoint
    damaged: dict[Path, str]
    finished_step: int

    @property
    def step(self) -> int:
        return self.checkpoint.manifest.step

    def best(self, now: RunIdentity) -> BestResult | None:
        """Returns the best held-out result so far, unless the run `now` measures it in another way."""
        manifest = self.checkpoint.manifest
        return manifest.best if manifest.run.best_fingerprint == now.best_fingerprint else None

    def last_step(self, now: RunIdentity) -> int | None:
        """Returns the step at which the run `now` ends, as far as that is known: this one, if it has stopped early."""
        return self.step if stop_reason(self.best(now), now.settings) else now.num_steps

    def how_to_continue(self, now: RunIdentity) -> str:
        """Says what to change so that a finished run goes on."""
        if stop_reason(self.best(now), now.settings):
            return "Change train.patience or train.stop_at to continue it"
        return f"Raise {_length_key(now)} to continue it"

    def changes(self, now: RunIdentity) -> dict[str, str]:
        """Returns a line for each setting that differs, and under "data" one for the training data."""
        before = self.checkpoint.manifest.run
        data = data_change(before, now)
        return changed_settings(before, now) | ({"data": data} if data else {})

    def require_continuation(self, now: RunIdentity) -> None:
        """Raises UserError unless the run `now` may continue this one."""
        before = self.checkpoint.manifest.run
        if lines := conflicts(before, now):
            fix = "Undo that to continue it"
            if data_change(before, now) in lines:
                fix += f", add {ALLOW_DATA_CHANGE}=true to continue on this data with the step and optimizer state"
            raise _refusal(f"{self.folder} holds another run:", lines, fix)
        reached = max(self.step, self.finished_step)
        if now.num_steps is not None and now.num_steps < reached:
            key = _length_key(now)
            length = f"is {now.num_steps}" if key == "train.steps" else f"makes {now.num_steps} steps"
            raise UserError(
                f"The run in {self.folder} has reached step {reached}, and {key} {length}. "
                f"Raise {key}, or choose another output_dir."
            )
        lines = [line for key, line in self.changes(now).items() if key not in _LENGTH_KEYS]
        if self.last_step(now) == self.finished_step and lines:
            heading = f"{self.folder} holds a finished run with other settings:"
            raise _refusal(heading, lines, self.how_to_continue(now))


def find_earlier_run(folder: Path, *, verify: bool = True) -> EarlierRun | None:
    """Returns the run to resume, or None if training can start from step 1 with nothing lost. Otherwise it refuses."""
    checkpoint, damaged = newest_checkpoint(folder, verify=verify)
    finished = finished_step(folder)
    refuse_foreign_logs(folder, has_checkpoint=checkpoint is not None or bool(damaged))
    if checkpoint is not None:
        return EarlierRun(folder, checkpoint, damaged, finished)
    faults = [f"{path.name} is damaged: {fault}" for path, fault in damaged.items()]
    if finished:
        heading = f"{folder} holds a finished run, and no whole checkpoint to continue it from."
        override = shlex.quote(f"lora.init_from={folder / ADAPTER_FOLDER}")
        fix = f"Choose another output_dir. To train its adapter further, add {override}"
        raise UserError("\n  ".join([heading, *faults]) + f"\n{fix}")
    if damaged:
        fix = f"Delete {folder / CHECKPOINTS_FOLDER} to start again"
        raise _refusal(f"{folder} has no whole checkpoint:", faults, fix)
    return None


def check_output_dir(recipe: Recipe) -> None:
    """Refuses an output_dir that the recipe cannot use, as far as that shows before the model and data are read."""
    folder = Path(recipe.output_dir)
    with claim_folder(folder):
        earlier = find_earlier_run(folder, verify=False)
    if earlier is not None:
        base = earlier.checkpoint.manifest.run.base_fingerprint  # Taken as unchanged until it is read.
        now = RunIdentity(settings=recipe_settings(recipe), base_fingerprint=base, num_steps=recipe.train.steps)
        earlier.require_continuation(now)


def _length_key(run: RunIdentity) -> str:
    return "train.epochs" if run.settings["train.epochs"] else "train.steps"


def _refusal(heading: str, lines: list[str], fix: str) -> UserError:
    return UserError("\n  ".join([heading, *lines]) + f"\n{fix}, or choose another output_dir.")
