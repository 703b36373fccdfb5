"""Warns, during a run and again at its end, that its steps are teaching the adapter nothing."""

from collections import deque
from collections.abc import Mapping, Sequence

from lora_bridge.recipe.schema import Recipe
from lora_bridge.tasks import task_of

# Fewer idle steps in a row happen by chance with a small batch and a sparse reward.
_NUM_STEPS = 5
_STEPS_BETWEEN_WARNINGS = 50


class StallWatch:
    """Warns when the latest steps' metrics show that training has stalled, as the task's `stall_reason` judges."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._latest: deque[Mapping[str, float]] = deque(maxlen=_NUM_STEPS)
        self._quiet_until = 0

    def warning_after(self, step: int, metrics: Mapping[str, float]) -> str | None:
        """Records a step, and returns a warning if one is due."""
        self._latest.append(metrics)
        if len(self._latest) < _NUM_STEPS or step < self._quiet_until:
            return None
        reason = task_of(self._recipe).stall_reason(self._recipe, self._latest)
        if reason is None:
            return None
        self._quiet_until = step + _STEPS_BETWEEN_WARNINGS
        return f"warning: In steps {step - _NUM_STEPS + 1} to {step}, {reason}"


def closing_warning(recipe: Recipe, steps: Sequence[Mapping[str, float]]) -> str | None:
    """Returns a warning if the whole run was stalled, or its last steps were. `steps` are metrics.jsonl's lines."""
    for when, chosen in (("all steps of this run", steps), (f"the last {_NUM_STEPS} steps", steps[-_NUM_STEPS:])):
        if chosen and (reason := task_of(recipe).stall_reason(recipe, chosen)):
            return f"warning: In {when}, {reason}"
    return None
