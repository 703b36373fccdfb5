"""Progress lines for work that takes minutes inside one step, such as a rollout or held-out evaluation."""

import time
from contextlib import suppress
from datetime import timedelta

from lora_bridge.console import log

# Work that ends sooner than this prints nothing.
_SECONDS_BETWEEN_LINES = 15.0


class WorkProgress:
    """Prints how much of `total` is done, the speed and the time left, a few times a minute on the first rank."""

    def __init__(self, label: str, total: int, unit: str) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._start = self._last_line = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES

    def update(self, done: int, tokens: int, fraction: float | None = None) -> None:
        """Records the items and tokens so far. `fraction` is the share of the work done, if not `done / total`."""
        if not self.is_due:
            return
        self._last_line = time.monotonic()
        seconds = self._last_line - self._start
        fraction = done / self._total if fraction is None else fraction
        text = f"{self._label}: {done}/{self._total} {self._unit}  {tokens / seconds:,.0f} tokens/s"
        if fraction:
            text += f"  about {timedelta(seconds=round(seconds * (1 - fraction) / fraction))} left"
        with suppress(OSError):  # Ctrl-C also ends a `tee` that we print to, and the run has yet to save.
            log(text)
