"""Notices a server that has gone while requests to it are still open.

After SIGTERM vLLM closes its port, but neither answers its open requests nor closes them. A machine that is switched
off does the same. Those requests would otherwise wait for the whole of `rollout.timeout`.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lora_bridge.rollouts.cancellation import Deadline, OpenRequests

_SECONDS_BETWEEN_PROBES = 2.0
# One failed probe may be a passing fault of the network, and cutting throws away every completion under way.
_FAILED_PROBES_TO_CUT = 2


class LivenessWatch:
    """Calls `is_listening` while requests are open, and fails them with ConnectionError once it keeps saying no."""

    def __init__(self, is_listening: Callable[[], bool]) -> None:
        self._is_listening = is_listening
        self._requests = OpenRequests()
        self._is_running = False
        self._lock = threading.Lock()

    @contextmanager
    def including(self, deadline: Deadline) -> Iterator[None]:
        with self._requests.including(deadline):
            with self._lock:
                if not self._is_running:
                    self._is_running = True
                    threading.Thread(target=self._watch, daemon=True).start()
            yield

    def _watch(self) -> None:
        failures = 0
        while True:
            time.sleep(_SECONDS_BETWEEN_PROBES)
            with self._lock:
                if not self._requests:
                    self._is_running = False
                    return
            failures = 0 if self._is_listening() else failures + 1
            if failures >= _FAILED_PROBES_TO_CUT:
                self._requests.cut(ConnectionError, "it stopped listening, and left the request unanswered")
