"""Limits the time of a whole HTTP request. httpx2's timeouts hold for each read, so a trickle of bytes escapes them."""

import socket
import threading
from contextlib import suppress
from typing import Any


class Deadline:
    """Cuts a request's connection after `seconds`, and then raises TimeoutError from its `with` block.

    `trace` must be the request's "trace" extension, through which it learns of the connection.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._socket: socket.socket | None = None
        self._has_passed = False
        self._timer = threading.Timer(seconds, self._expire)
        self._timer.daemon = True

    def __enter__(self) -> None:
        self._timer.start()

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        self._timer.join()
        if self._socket is not None:
            self._socket.close()
        if self._has_passed:
            raise TimeoutError(f"no whole reply came within {self._seconds:g} s")

    def trace(self, event: str, info: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            # A duplicate, since TLS takes the original over.
            self._socket = info["return_value"].get_extra_info("socket").dup()
            if self._has_passed:
                self._expire()

    def _expire(self) -> None:
        self._has_passed = True
        if self._socket is not None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
