"""JSON over HTTP to a rollout server, with timeouts and bounded retries. It follows no redirect and uses no proxy."""

import json
import os
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from lora_bridge.errors import UserError

_CONNECT_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 30
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_SHOWN_CHARACTERS = 500


class RefusedError(UserError):
    """The server is there, and has answered with an error."""


class Connection:
    """For any number of threads. The API key is read from `key_variable`, and is in no message."""

    def __init__(self, url: str, key_variable: str, *, timeout: float, retries: int) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._key_variable, self._timeout, self._retries = key_variable, timeout, retries
        try:
            self._address = urlsplit(self.url)
            is_address = (
                self._address.scheme in ("http", "https") and self._address.hostname and self._address.port != 0
            )
        except ValueError:
            is_address = False
        if not is_address:
            raise UserError(
                f"rollout.url={url} must start with http:// or https:// and a host, as in http://node:8000."
            )
        self._key = os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{key_variable} has characters that an HTTP header cannot hold. Set it again.")

    def request(self, route: str, body: dict[str, Any] | None = None, *, patient: bool = True) -> bytes:
        """POSTs `body`, or GETs without one. An impatient request is tried once, and briefly."""
        retries, seconds = (self._retries, self._timeout) if patient else (0, min(self._timeout, _CONNECT_SECONDS))
        for attempt in range(retries + 1):
            time.sleep(min((2**attempt - 1) / 2, _LONGEST_PAUSE_SECONDS))
            try:
                status, data = self._exchange(route, body, seconds)
            except (OSError, HTTPException, UnicodeError) as error:
                if attempt < retries:
                    continue
                is_slow = isinstance(error, TimeoutError)
                fix = "If it is only slow, raise rollout.timeout" if is_slow else "Start it, or correct rollout.url"
                raise UserError(
                    f"The rollout server at {self.url} did not answer {route} (tries: {retries + 1}): "
                    f"{self.shown(str(error))}. {fix}, and run the same command again."
                ) from None
            if status not in _BUSY_STATUSES:
                break
        if status in (401, 403):
            raise RefusedError(f"The rollout server at {self.url} wants a valid API key. Set {self._key_variable}.")
        if status != 200:
            text = self.shown(data.decode(errors="replace"))
            raise RefusedError(f"The rollout server at {self.url} answered {route} with {status}: {text}")
        return data

    def request_json(self, route: str, body: dict[str, Any] | None = None) -> Any:
        data = self.request(route, body)
        try:
            return json.loads(data)
        except ValueError:
            text = self.shown(data.decode(errors="replace"))
            raise UserError(f"{self.url}{route} did not answer with JSON. Check rollout.url. It said: {text}") from None

    def shown(self, text: str) -> str:
        """What a server said, fit for a message."""
        return (text.replace(self._key, "***") if self._key else text)[:_SHOWN_CHARACTERS]

    def _exchange(self, route: str, body: dict[str, Any] | None, seconds: float) -> tuple[int, bytes]:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        kind = HTTPSConnection if self._address.scheme == "https" else HTTPConnection
        with closing(kind(self._address.netloc, timeout=min(seconds, _CONNECT_SECONDS))) as connection:
            connection.connect()
            connection.sock.settimeout(seconds)
            connection.request(method, self._address.path + route, content, headers)
            response = connection.getresponse()
            return response.status, response.read()
