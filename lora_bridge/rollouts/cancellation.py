"""Ends HTTP requests that are still open: when their time is up, or when the caller no longer wants them."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class CancelledError(Exception):
    """The request was cancelled by its caller, so its result no longer matters."""


class Deadline:
    """Cuts a request's connection after `seconds`, and then raises TimeoutError from its `with` block.

    httpx2's own timeouts hold for each read, so a trickle of bytes escapes them. `trace` must be the request's "trace"
    extension, through which it learns of the connection.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._socket: socket.socket | None = None
        self._error: Exception | None = None
        self._timer = threading.Timer(seconds, self.cut, [TimeoutError(f"no whole reply came within {seconds:g} s")])
        self._timer.daemon = True

    def __enter__(self) -> None:
        self._timer.start()

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        self._timer.join()
        if self._socket is not None:
            self._socket.close()
        if self._error is not None:
            raise self._error

    def trace(self, event: str, info: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            # A duplicate, since TLS takes the original over.
            self._socket = info["return_value"].get_extra_info("socket").dup()
            if self._error is not None:
                self.cut(self._error)

    def cut(self, error: Exception) -> None:
        """Cuts the connection now, from any thread. The `with` block then raises `error`."""
        self._error = error
        if self._socket is not None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)


class OpenRequests:
    """A set of open requests that can be cut together."""

    def __init__(self) -> None:
        self._deadlines: set[Deadline] = set()
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._deadlines)

    @contextmanager
    def including(self, deadline: Deadline) -> Iterator[None]:
        with self._lock:
            self._deadlines.add(deadline)
        try:
            yield
        finally:
            with self._lock:
                self._deadlines.remove(deadline)

    def cut(self, error_type: type[Exception], *message: str) -> None:
        with self._lock:
            for deadline in self._deadlines:
                deadline.cut(error_type(*message))


class Cancellation:
    """Lets one thread cancel the requests that other threads make with it, both the open ones and those to come.

    Both servers stop generating for a request whose connection has closed.
    """

    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self._requests = OpenRequests()

    def cancel(self) -> None:
        self._cancelled.set()
        self._requests.cut(CancelledError)

    def sleep(self, seconds: float) -> None:
        """Waits for `seconds`, or raises CancelledError as soon as it is cancelled."""
        if self._cancelled.wait(seconds):
            raise CancelledError

    @contextmanager
    def including(self, deadline: Deadline) -> Iterator[None]:
        with self._requests.including(deadline):
            if self._cancelled.is_set():
                raise CancelledError
            yield
