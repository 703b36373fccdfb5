"""Turns a signal into a request to stop once the step under way is whole, or has not yet begun to learn."""

import os
import signal
import threading
import time
from contextlib import ExitStack, suppress
from types import FrameType

# One Ctrl-C can arrive twice: from the terminal, and from a launcher that passes it on.
_ECHO_SECONDS = 1.0
_STOPPING = b"\nStopping at the first safe moment, with a checkpoint.\n"
_STOPPING_UNDER_TORCHRUN = (
    b"\nStopping at the first safe moment, with a checkpoint unless torchrun kills its workers first. It waits 30 s by "
    b"default: for longer steps, start it with --shutdown-timeout SECONDS.\n"
)


class StopRequest(ExitStack):
    """Catches SIGTERM, SIGINT and SIGHUP inside its `with` block, so that the run can save before it stops.

    `signal_number` is the first signal caught, or 0. A later Ctrl-C stops at once.
    """

    def __init__(self, *, announce: bool) -> None:
        super().__init__()
        self.signal_number = 0
        self._received_at = 0.0
        self._announce = announce

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    self.callback(signal.signal, number, signal.signal(number, self._receive) or signal.SIG_DFL)
        return self

    def _receive(self, number: int, _: FrameType | None) -> None:
        if not self.signal_number:
            self.signal_number = number
            self._received_at = time.monotonic()
            if self._announce:
                with suppress(OSError):  # Not print: the handler may have interrupted one.
                    os.write(2, _STOPPING_UNDER_TORCHRUN if "TORCHELASTIC_RUN_ID" in os.environ else _STOPPING)
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
