"""Draws the metrics of runs against the step. It needs matplotlib, which is optional."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_bridge.formats.staging import keep_original, staged_folder

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CURVES_FILE = "curves.png"
# Goes into the picture's metadata, and tells a run's picture from a user's of the same name.
_MAKER = "lora_bridge"
# The lines of one metrics.jsonl.
Steps = Sequence[Mapping[str, Any]]


def write_curves(folder: Path, steps: Steps, main_metric: str, best_step: int | None) -> None:
    """Writes a run's curves.png: its main metric, any others that are also held out, the gradient and the rate."""
    also_held_out = [name for name in steps[0] if f"initial_eval_{name}" in steps[0]]
    names = [name for name in dict.fromkeys([main_metric, *also_held_out, "grad_norm", "lr"]) if name in steps[0]]
    picture = draw_curves({"training": steps}, names, best_step)
    path = folder / CURVES_FILE
    if path.is_file() and f"Software\0{_MAKER}".encode() not in path.read_bytes():
        keep_original(path)
    with staged_folder(folder) as staging:
        (staging / CURVES_FILE).write_bytes(picture)


def draw_curves(runs: Mapping[str, Steps], names: Sequence[str], best_step: int | None = None) -> bytes:
    """Returns a PNG with a panel for each metric in `names`, and in it a line for each run with its held-out points."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    heights = [3.4] + [1.4] * (len(names) - 1)
    with rc_context({"text.parse_math": False, "text.usetex": False}):  # Labels hold the names of users' files.
        figure = Figure(figsize=(8, sum(heights)), layout="constrained")
        panels = figure.subplots(len(names), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for axes, name in zip(panels, names, strict=True):
            for label, steps in runs.items():
                _draw_run(axes, label, steps, name, is_alone=len(runs) == 1)
            if best_step is not None:
                axes.axvline(best_step, color="grey", linestyle=":", label=f"best: step {best_step}")
            axes.set_ylabel(name)
            axes.grid(alpha=0.3)
        panels[-1].set_xlabel("step")
        panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=110, metadata={"Software": _MAKER})
    return picture.getvalue()


def _draw_run(axes: "Axes", label: str, steps: Steps, name: str, *, is_alone: bool) -> None:
    """Draws one metric of one run. Among several runs, its held-out points take its colour and sources are left out."""
    (curve,) = axes.plot(*_points(steps, name), linewidth=1, marker="." if len(steps) == 1 else "", label=label)
    held_out = f"eval_{name}"
    if not any(held_out in step for step in steps):
        return
    if not is_alone:
        axes.plot(*_points(steps, held_out), "o", color=curve.get_color(), label=f"{label}, held out")
        return
    axes.plot(*_points(steps, held_out), "o-", color="black", label="held out")
    for key in dict.fromkeys(key for step in steps for key in step if key.startswith(f"{held_out}/")):
        axes.plot(*_points(steps, key), ".--", linewidth=1, label=f"held out: {key.partition('/')[2]}")


def _points(steps: Steps, key: str) -> tuple[list[int], list[float]]:
    """Returns the steps that have `key`, and its values. The value from before training stands at step 0."""
    points = [(0, steps[0][f"initial_{key}"])] if f"initial_{key}" in steps[0] else []
    points += [(step["step"], step[key]) for step in steps if key in step]
    return [step for step, _ in points], [math.nan if value is None else value for _, value in points]
