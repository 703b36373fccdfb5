"""Where each step's figures go: metrics.jsonl, and TensorBoard or W&B if asked."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import LogSection

METRICS_FILE = "metrics.jsonl"


def check_trackers(log: LogSection) -> None:
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        if getattr(log, key) and find_spec(package) is None:
            raise UserError(f"log.{key} is set, but {package} is not installed. Run: pip install {package}")


class MetricsLog(ExitStack):
    def __init__(self, folder: Path, log: LogSection) -> None:
        super().__init__()
        self.file = self.enter_context((folder / METRICS_FILE).open("a", encoding="utf-8"))
        self.trackers: list[Callable[[dict[str, float], int], None]] = []
        if log.tensorboard:
            self._add_tensorboard(folder)
        if log.wandb_project:
            self._add_wandb(folder, log.wandb_project)

    def write(self, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN or infinity.
        self.file.write(json.dumps({name: x if math.isfinite(x) else None for name, x in metrics.items()}) + "\n")
        self.file.flush()
        for tracker in self.trackers:
            tracker({name: value for name, value in metrics.items() if name != "step"}, int(metrics["step"]))

    def _add_tensorboard(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        writer = self.enter_context(SummaryWriter(str(folder / "tensorboard")))

        def track(figures: dict[str, float], step: int) -> None:
            for name, value in figures.items():
                writer.add_scalar(name, value, step)

        self.trackers.append(track)

    def _add_wandb(self, folder: Path, project: str) -> None:
        import wandb

        run = self.enter_context(wandb.init(project=project, name=folder.name, dir=folder))
        self.trackers.append(lambda figures, step: run.log(figures, step=step))
