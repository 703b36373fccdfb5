"""Where the HTTP client sends its requests, and how many at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lora_bridge.errors import UserError
from lora_bridge.rollouts import liveness
from lora_bridge.rollouts.cancellation import Cancellation, CancelledError
from lora_bridge.rollouts.connection import Connection
from tests.rollouts.loopback_server import LoopbackServer


@pytest.fixture
def server():
    with LoopbackServer("vllm", base=None) as server:
        yield server


@pytest.fixture
def bystander():
    with LoopbackServer("vllm", base=None) as server:
        yield server


def connect(url):
    return Connection(url, "VLLM_API_KEY", timeout=60, retries=0)


def test_a_proxy_in_the_environment_is_not_used(server, bystander, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, bystander.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert connect(server.url).request_json("/v1/models")["data"][0]["id"] == "base"
    assert not bystander.routes


def test_a_redirect_is_reported_and_not_followed(server, bystander):
    server.faults = {"/v1/models": [lambda _: (307, "moved", ("Location", f"{bystander.url}/v1/models"))]}
    with pytest.raises(UserError, match="307: moved"):
        connect(server.url).request("/v1/models")
    assert not bystander.routes


def test_the_timeout_holds_for_a_whole_request_and_not_for_each_read(server):
    server.seconds_per_byte = 0.05
    server.faults = {"/v1/models": [lambda _: (200, " " * 200)]}
    with pytest.raises(UserError, match=r"no whole reply came within 0.5 s.*raise rollout.timeout"):
        Connection(server.url, "VLLM_API_KEY", timeout=0.5, retries=0).request("/v1/models")


def test_a_path_in_the_url_comes_before_the_route(server):
    with pytest.raises(UserError, match="404"):
        connect(f"{server.url}/team/v1/").request("/v1/models")
    assert server.routes == ["/team/v1/models"]


def test_a_slow_server_that_still_listens_is_waited_for(server, monkeypatch):
    monkeypatch.setattr(liveness, "_SECONDS_BETWEEN_PROBES", 0.01)
    probed = threading.Event()
    server.faults = {
        "/slow": [lambda _: probed.wait(60) and (200, "done")],
        "/v1/models": [lambda _: (503, "busy")] * 4 + [lambda reply: probed.set() or reply],
    }
    assert connect(server.url).request("/slow", {}) == b"done"


def test_cancelling_ends_an_open_request_and_refuses_the_next(server):
    cancellation = Cancellation()
    released = threading.Event()
    server.faults = {"/slow": [lambda _: cancellation.cancel() or released.wait(600)]}
    for _ in range(2):
        with pytest.raises(CancelledError):
            connect(server.url).request("/slow", {}, cancellation)
    released.set()
    assert server.routes.count("/slow") == 1


def test_the_client_does_not_limit_concurrent_requests(server):
    count = 110  # httpx2's default limit is 100
    all_arrived = threading.Barrier(count, timeout=60)

    def wait_for_the_others(reply):
        all_arrived.wait()
        return reply

    server.faults = {"/v1/models": [wait_for_the_others] * count}
    with ThreadPoolExecutor(count) as pool:
        replies = list(pool.map(connect(server.url).request_json, ["/v1/models"] * count))
    assert [reply["object"] for reply in replies] == ["list"] * count


@pytest.mark.parametrize("url", ["node:8000", "ftp://node", "http://", "http://node:0", "http://node:x", "http://[::1"])
def test_a_malformed_url_is_refused_before_any_request(url):
    with pytest.raises(UserError, match="must start with http://"):
        connect(url)
