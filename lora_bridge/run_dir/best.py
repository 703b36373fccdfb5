"""Follows a run's best held-out result: when to stop for it, and the copy of its adapter in best/. No torch.

A new best is saved as a checkpoint first, whose manifest records it, and best/ is copied from there. So whatever a
kill interrupts, the checkpoint that a run resumes from says what best/ must hold.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lora_bridge.console import log
from lora_bridge.run_dir.folder import BEST_FOLDER, publish_adapter, writing_to
from lora_bridge.run_dir.history import checkpoint_folder, set_aside
from lora_bridge.run_dir.manifest import BestResult, DamagedCheckpointError, read_manifest, verify_files


def after_evaluation(
    best: BestResult | None, step: int, metric: str, value: float, *, higher_is_better: bool
) -> BestResult | None:
    """Returns the record after one more evaluation. A tie is no improvement, nor is a value that is not finite."""
    if math.isfinite(value) and (best is None or (value > best.value if higher_is_better else value < best.value)):
        return BestResult(step=step, metric=metric, value=value, higher_is_better=higher_is_better, last_evaluated=step)
    return best and best.model_copy(update={"evaluations_since": best.evaluations_since + 1, "last_evaluated": step})


def stop_reason(best: BestResult | None, settings: Mapping[str, Any]) -> str | None:
    """Says why a run with these settings, by dotted key, stops early, or returns None if it goes on."""
    if best is None:
        return None
    goal = settings["train.stop_at"]
    patience = settings["train.patience"]
    if goal is not None and (best.value >= goal if best.higher_is_better else best.value <= goal):
        return f"{best.metric} is {best.value:.4g}, which meets train.stop_at={goal:g}"
    if patience is not None and best.evaluations_since >= patience:
        return f"{best.metric} has not improved since step {best.step}, and train.patience is {patience}"
    return None


def publish_best(folder: Path, best: BestResult) -> None:
    """Copies the adapter of the best step's checkpoint to best/."""
    with writing_to(folder):
        publish_adapter(folder, checkpoint_folder(folder, best.step), best.step, name=BEST_FOLDER)


def restore_best(folder: Path, best: BestResult | None) -> None:
    """Makes best/ agree with the record that a start begins with. One that the record does not know is set aside."""
    if best is not None:
        checkpoint = checkpoint_folder(folder, best.step)
        with suppress(DamagedCheckpointError):  # Then best/ is the only copy.
            verify_files(checkpoint, read_manifest(checkpoint))
            publish_best(folder, best)
    elif (folder / BEST_FOLDER).exists():
        with writing_to(folder):
            kept = set_aside(folder / BEST_FOLDER, "earlier")
        log(f"The best result is counted afresh, since none so far was measured as it is now. best/ is kept as {kept}.")
