"""JSON over HTTP to a rollout server, with timeouts and bounded retries."""

import json
import os
from typing import Any

import urllib3

from lora_bridge.errors import UserError

_CONNECT_SECONDS = 10
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_SHOWN_CHARACTERS = 500


class RefusedError(UserError):
    """The server is there, and has answered with an error."""


class Connection:
    """Safe to use from `num_threads` threads. The API key is read from `key_variable`, and is in no message."""

    def __init__(self, url: str, key_variable: str, *, timeout: float, retries: int, num_threads: int) -> None:
        if not url.startswith(("http://", "https://")):
            raise UserError(f"rollout.url={url} must start with http:// or https://.")
        self.url, self._key_variable = url.rstrip("/").removesuffix("/v1"), key_variable
        self._timeout, self._retries = timeout, retries
        self._key = os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{key_variable} has characters that an HTTP header cannot hold. Set it again.")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._pool = urllib3.PoolManager(maxsize=num_threads, headers=headers)

    def request(self, route: str, body: dict[str, Any] | None = None, *, patient: bool = True) -> bytes:
        """POSTs `body`, or GETs without one. An impatient request is tried once, and briefly."""
        retries, seconds = (self._retries, self._timeout) if patient else (0, min(self._timeout, _CONNECT_SECONDS))
        try:
            response = self._pool.request(
                "GET" if body is None else "POST",
                self.url + route,
                json=body,
                redirect=False,
                timeout=urllib3.Timeout(connect=min(seconds, _CONNECT_SECONDS), read=seconds),
                retries=urllib3.Retry(
                    retries,
                    allowed_methods=None,
                    status_forcelist=_BUSY_STATUSES,
                    backoff_factor=0.5,
                    backoff_max=30,
                    raise_on_status=False,
                    respect_retry_after_header=False,
                ),
            )
        except urllib3.exceptions.HTTPError as error:
            reason = getattr(error, "reason", None) or error
            is_slow = isinstance(reason, urllib3.exceptions.ReadTimeoutError)
            fix = "If it is only slow, raise rollout.timeout" if is_slow else "Start it, or correct rollout.url"
            raise UserError(
                f"The rollout server at {self.url} did not answer {route} (tries: {retries + 1}): "
                f"{self.shown(str(reason))}. {fix}, and run the same command again."
            ) from None
        if response.status in (401, 403):
            raise RefusedError(f"The rollout server at {self.url} wants a valid API key. Set {self._key_variable}.")
        if response.status != 200:
            text = self.shown(response.data.decode(errors="replace"))
            raise RefusedError(f"The rollout server at {self.url} answered {route} with {response.status}: {text}")
        return response.data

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

    def close(self) -> None:
        self._pool.clear()
