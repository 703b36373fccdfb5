"""A run's logs: metrics.jsonl, samples.jsonl, and TensorBoard or W&B if the recipe asks for them."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lora_bridge.distributed import World
from lora_bridge.errors import UserError
from lora_bridge.formats.staging import staged_folder
from lora_bridge.recipe.schema import LogSection, Recipe
from lora_bridge.run_dir.folder import METRICS_FILE, SAMPLES_FILE, writing_to


def check_trackers(log: LogSection) -> None:
    """Refuses a tracker whose package is not installed."""
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        if getattr(log, key) and find_spec(package) is None:
            raise UserError(f"log.{key} is set, but {package} is not installed. Run: pip install {package}")


def append_samples(world: World, folder: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """Has the first rank append `records` to samples.jsonl.

    Each record's first key must be "step", since a resumed run reads it to drop the lines of steps that it repeats.
    """

    def write() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # A reward's message may hold a lone surrogate, for which this handler writes a JSON escape.
            with (folder / SAMPLES_FILE).open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        except OSError as error:
            fix = "Make room, and run the same command again."
            raise UserError(f"Cannot write {folder / SAMPLES_FILE}: {error}. {fix}") from None

    world.on_first(write)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Returns the lines of metrics.jsonl. It skips any that a crash has garbled, as resuming does."""
    lines = []
    with suppress(FileNotFoundError), (folder / METRICS_FILE).open("rb") as file:
        for line in file:
            with suppress(ValueError):
                lines.append(json.loads(line))
    return lines


def _as_line(metrics: Mapping[str, float | None]) -> str:
    # JSON has no NaN or infinity.
    return json.dumps({name: x if x is not None and math.isfinite(x) else None for name, x in metrics.items()}) + "\n"


class MetricsLog(ExitStack):
    """Writes step metrics. It opens nothing until asked, so every rank can hold one that only the first uses."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.folder = Path(recipe.output_dir)
        self.trackers: list[Callable[[dict[str, float], int], None]] = []

    def start_trackers(self, first_step: int) -> None:
        if self.recipe.log.tensorboard:
            self._add_tensorboard(first_step)
        if self.recipe.log.wandb_project:
            self._add_wandb()

    def write(self, metrics: Mapping[str, float]) -> None:
        with writing_to(self.folder):
            with (self.folder / METRICS_FILE).open("a", encoding="utf-8") as file:
                file.write(_as_line(metrics))
            self._track(metrics)

    def amend(self, step: int, metrics: Mapping[str, float]) -> None:
        """Adds `metrics` to the line that `step` already has."""
        lines = [line | dict(metrics) if line["step"] == step else line for line in read_metrics(self.folder)]
        with writing_to(self.folder):
            with staged_folder(self.folder) as staging:
                (staging / METRICS_FILE).write_text("".join(map(_as_line, lines)), encoding="utf-8")
            self._track({"step": step, **metrics})

    def _track(self, metrics: Mapping[str, float]) -> None:
        for tracker in self.trackers:
            tracker({name: value for name, value in metrics.items() if name != "step"}, int(metrics["step"]))

    def _add_tensorboard(self, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what an interrupted run logged after its last checkpoint.
        with writing_to(self.folder):
            writer = self.enter_context(SummaryWriter(str(self.folder / "tensorboard"), purge_step=first_step))

        def track(metrics: dict[str, float], step: int) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        self.trackers.append(track)

    def _add_wandb(self) -> None:
        import wandb

        # W&B drops a step that its run has passed, so each start is a run of its own, in one group.
        name = self.folder.name
        config = self.recipe.model_dump(mode="json")
        try:
            run = wandb.init(
                project=self.recipe.log.wandb_project, name=name, group=name, dir=self.folder, config=config
            )
        except wandb.Error as error:
            raise UserError(
                f"Cannot start W&B: {error}\nSet WANDB_API_KEY or WANDB_MODE=offline, or unset log.wandb_project."
            ) from None
        self.enter_context(run)
        self.trackers.append(lambda metrics, step: run.log(metrics, step=step))
