"""The error for mistakes that the user can fix, and the one with which a signal ends a wait."""

from collections.abc import Iterable
from difflib import get_close_matches

from lora_bridge.terminal import printable


class UserError(ValueError):
    """A mistake in a recipe, data file, adapter or layout. The message names the cause and the fix."""

    def __str__(self) -> str:
        # The message may quote a row or a server, and in a user's own program it is Python that prints it.
        return printable(super().__str__())


class Interrupted(Exception):
    """A signal asked the run to stop while it was sampling or waiting for a server. Every rank raises it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence for an error message that names the choices nearest to `word`, or nothing if none is near."""
    nearest = get_close_matches(word, sorted(set(choices)), n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
