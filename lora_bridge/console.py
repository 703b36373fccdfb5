"""What a run prints. Only the first rank prints anything."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from types import TracebackType

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from lora_bridge.distributed import launch_rank
from lora_bridge.spec import FactorPlan, Projection, layer_pattern
from lora_bridge.terminal import show

_SHOWN_METRICS = ("loss", "reward", "accuracy", "margin", "kl", "grad_norm")


def _is_first_rank() -> bool:
    return launch_rank() == 0


def log(text: str) -> None:
    if _is_first_rank():
        show(text)


def show_adapters(projections: Sequence[Projection], plans: Mapping[str, FactorPlan]) -> None:
    """Prints a table of the adapted projections, with one row for those that repeat in every layer."""
    layers: Counter[tuple[str, ...]] = Counter()
    parameters: Counter[tuple[str, ...]] = Counter()
    for projection in projections:
        if plan := plans.get(projection.name):
            shared = "".join(name for name, is_shared in (("A", plan.shared_a), ("B", plan.shared_b)) if is_shared)
            experts = (
                f"{projection.num_experts}{f', shared {shared}' if shared else ''}" if projection.num_experts else ""
            )
            row = (layer_pattern(projection.name).rpartition(".*.")[2], experts, str(plan.rank), f"{plan.scale:.3g}")
            layers[row] += 1
            parameters[row] += plan.num_parameters(projection)
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("Adapted", overflow="fold")
    for heading in ("Experts", "Rank", "Scale", "Layers", "Parameters"):
        table.add_column(heading, justify="right")
    for cells, count in layers.items():
        table.add_row(*cells, str(count), f"{parameters[cells]:,}")
    if _is_first_rank():
        console = Console()
        (console if console.is_terminal else Console(width=120)).print(table)
    log(f"{parameters.total():,} parameters train.")


class StepProgress:
    """Shows each step's metrics: as a bar on a terminal, and as one plain line a step anywhere else."""

    def __init__(self, first_step: int, last_step: int) -> None:
        self.first_step = first_step
        self.last_step = last_step
        self.seconds = 0.0
        console = Console()
        columns = (BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}"))
        self.bar = Progress(*columns, console=console) if console.is_terminal and _is_first_rank() else None

    def __enter__(self) -> "StepProgress":
        if self.bar is not None:
            self.task = self.bar.add_task("", total=self.last_step, completed=self.first_step - 1)
            self.bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self.bar is not None:
            self.bar.stop()

    def update(self, metrics: Mapping[str, float]) -> None:
        step = int(metrics["step"])
        self.seconds += metrics["step_seconds"]
        left = timedelta(seconds=round(self.seconds / (step - self.first_step + 1) * (self.last_step - step)))
        shown = [name for name in _SHOWN_METRICS if name in metrics and (self.bar is None or name != "grad_norm")]
        values = "  ".join(f"{name} {metrics[name]:.4f}" for name in shown)
        text = f"{values}  epoch {metrics['epoch']:.2f}  {metrics['tokens_per_second']:,.0f} tokens/s  {left} left"
        if self.bar is None:
            log(f"step {step}/{self.last_step}  {text}")
        else:
            self.bar.update(self.task, completed=step, description=text)
