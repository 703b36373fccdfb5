"""Exchanges JSON with a rollout server over HTTP, with timeouts and a limited number of retries."""

import json
import os
import ssl
from collections.abc import Collection
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from lora_bridge.errors import UserError
from lora_bridge.rollouts.cancellation import Cancellation, Deadline
from lora_bridge.rollouts.liveness import LivenessWatch

# Both servers answer it without waiting for the model.
MODELS_ROUTE = "/v1/models"

_CONNECT_SECONDS = 5
_BEST_EFFORT_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 30
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_QUOTED_CHARACTERS = 500


class RefusedError(UserError):
    """The server was reached, and answered with an error status."""


class KeyRefusedError(RefusedError):
    """The server wants another API key."""


class UnreachableError(UserError):
    """No answer came from the server."""


class Connection:
    """Sends requests to one server, from any number of threads.

    The API key is read from the environment variable `key_variable`, and never appears in a message. Nor does the key
    in `admin_key_variable`, which is for a server that wants another one before it changes its adapters.

    Requests go to `url` and nowhere else: they pass through httpx2's transport and not its `Client`, so no proxy from
    the environment, redirect or cookie applies. Messages call it the `role` server, and name the recipe key `url_key`.
    """

    def __init__(
        self,
        url: str,
        key_variable: str,
        *,
        timeout: float,
        retries: int,
        admin_key_variable: str | None = None,
        role: str = "rollout",
        url_key: str = "rollout.url",
    ) -> None:
        import httpx2  # Only runs that sample on a server need it.

        self.url = url.rstrip("/").removesuffix("/v1")
        self._base_url = _checked_base_url(self.url, typed=f"{url_key}={url}")
        self._role = role
        self._url_key = url_key
        self._key_variable = key_variable
        self._key = _read_key(key_variable)
        self._admin_key_variable = admin_key_variable or key_variable
        self._admin_key = _read_key(self._admin_key_variable) or self._key
        self._timeout = timeout
        self._retries = retries
        # The caller limits the concurrency. No idle connection is kept, since the server may close one just as it is
        # reused, which would cost a retry.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = httpx2.HTTPTransport(verify=ssl.create_default_context(), limits=limits)
        self._liveness = LivenessWatch(self._is_listening)

    def request(
        self,
        route: str,
        body: dict[str, Any] | None = None,
        cancellation: Cancellation | None = None,
        *,
        best_effort: bool = False,
        as_admin: bool = False,
        final_statuses: Collection[int] = (),
    ) -> bytes:
        """POSTs `body` to `route`, or GETs it if there is no body, and returns the reply's content.

        A network failure, a server that has gone or a busy one is retried after a growing pause, but `final_statuses`
        are not. A `best_effort` request, as for cleaning up, is tried once and with a short timeout.
        """
        import httpx2

        cancellation = cancellation or Cancellation()
        key = self._admin_key if as_admin else self._key
        retries = 0 if best_effort else self._retries
        seconds = min(self._timeout, _BEST_EFFORT_SECONDS) if best_effort else self._timeout
        for attempt in range(retries + 1):
            cancellation.sleep(min(2**attempt - 1, 2 * _LONGEST_PAUSE_SECONDS) / 2)
            deadline = Deadline(seconds)
            try:
                with cancellation.including(deadline), self._liveness.including(deadline):
                    status, content = self._send(route, body, key, deadline)
            except (httpx2.RequestError, httpx2.InvalidURL, UnicodeError, TimeoutError, ConnectionError) as error:
                if attempt < retries:
                    continue
                is_slow = isinstance(error, TimeoutError)
                fix = f"Start it, or correct {self._url_key}"
                fix = "If it is only slow, raise rollout.timeout" if is_slow else fix
                raise UnreachableError(
                    f"The {self._role} server at {self.url} did not answer {route} (tries: {retries + 1}): "
                    f"{self.excerpt(str(error).rstrip('.'))}. {fix}, and run the same command again."
                ) from None
            if status not in _BUSY_STATUSES or status in final_statuses:
                break
        if status in (401, 403):
            variable = self._admin_key_variable if as_admin else self._key_variable
            raise KeyRefusedError(
                f"The {self._role} server at {self.url} wants a valid API key for {route}. Set {variable} to the same "
                "secret here and where the server starts."
            )
        if status != 200:
            text = self.excerpt(content.decode(errors="replace"))
            raise RefusedError(f"The {self._role} server at {self.url} answered {route} with {status}: {text}")
        return content

    def request_json(
        self,
        route: str,
        body: dict[str, Any] | None = None,
        cancellation: Cancellation | None = None,
        *,
        best_effort: bool = False,
    ) -> Any:
        """Sends a request as `request` does, and parses the reply as JSON."""
        content = self.request(route, body, cancellation, best_effort=best_effort)
        try:
            return json.loads(content)
        except ValueError:
            text = self.excerpt(content.decode(errors="replace"))
            raise UserError(
                f"{self.url}{route} did not answer with JSON. Check {self._url_key}. It said: {text}"
            ) from None

    def excerpt(self, text: str) -> str:
        """Shortens a server's reply for an error message, and masks the API keys in it."""
        for key in sorted(filter(None, (self._key, self._admin_key)), key=len, reverse=True):
            text = text.replace(key, "***")
        return text[:_QUOTED_CHARACTERS]

    def _is_listening(self) -> bool:
        """Returns whether the server still takes connections. One that is too busy to answer soon still does."""
        import httpx2

        try:
            self._send(MODELS_ROUTE, None, self._key, Deadline(_BEST_EFFORT_SECONDS))
        except (httpx2.RequestError, httpx2.InvalidURL, UnicodeError, OSError) as error:
            return isinstance(error, TimeoutError)
        return True

    def _send(self, route: str, body: dict[str, Any] | None, key: str, deadline: Deadline) -> tuple[int, bytes]:
        import httpx2

        timeout = httpx2.Timeout(None, connect=min(deadline.seconds, _CONNECT_SECONDS))
        request = httpx2.Request(
            "GET" if body is None else "POST",
            self._base_url + route,
            json=body,
            headers={"Authorization": f"Bearer {key}"} if key else None,
            extensions={"timeout": timeout.as_dict(), "trace": deadline.trace},
        )
        with deadline, closing(self._transport.handle_request(request)) as response:
            return response.status_code, response.read()


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{variable} has characters that an HTTP header cannot hold. Set it again.")
    return key


def _checked_base_url(url: str, typed: str) -> str:
    """Returns `url` without any query or fragment, ready for a route. An error quotes what the user `typed`."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc}{parts.path}"
    except ValueError:  # The port is not a number in range, or a bracket is unclosed.
        pass
    raise UserError(f"{typed} must start with http:// or https:// and a host, as in http://node:8000.")
