"""How much better each answer is than its group."""

import statistics
from collections.abc import Sequence

# Keeps rewards that barely differ from being stretched to a whole standard deviation.
_DEVIATION_FLOOR = 1e-4


def group_advantages(rewards: Sequence[float | None], *, scaled: bool) -> list[float]:
    """An answer without a reward gets 0 and is no part of the baseline."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    # `statistics` computes with exact fractions, so a reward that equals the mean gets exactly 0.
    mean = statistics.mean(known)
    scale = statistics.stdev(known) + _DEVIATION_FLOOR if scaled else 1.0
    return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]
