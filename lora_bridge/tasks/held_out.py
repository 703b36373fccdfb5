"""Scores held-out rows a part at a time, so that a long evaluation shows its progress."""

from collections.abc import Sequence

from lora_bridge.engines.base import Engine
from lora_bridge.engines.protocol import DEFAULT_ADAPTER, LossItem, TokenScores, samples_of
from lora_bridge.progress import WorkProgress

# Rows go to the engine this many micro-batches a rank at a time: enough to fill a pipeline, and few enough for progress
# to show.
_MICRO_BATCHES = 16


def score_in_parts(
    engine: Engine, rows: Sequence[LossItem], label: str, adapter: str | None = DEFAULT_ADAPTER
) -> list[TokenScores]:
    """Returns what `engine.forward` gives for `rows`. `label` starts each line of progress."""
    progress = WorkProgress(label, len(rows), "rows")
    rows_at_once = _MICRO_BATCHES * engine.settings.micro_batch_size * engine.world.size
    scores = []
    num_processed = 0
    for start in range(0, len(rows), rows_at_once):
        part = rows[start : start + rows_at_once]
        scores += engine.forward(part, adapter=adapter)
        num_processed += sum(len(sample) for row in part for sample in samples_of(row))
        progress.update(start + len(part), num_processed)
    return scores
