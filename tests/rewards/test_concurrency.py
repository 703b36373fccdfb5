"""Slow rewards run side by side, and a failure still stays with its answer. Nothing here compares times."""

from contextlib import closing
from pathlib import Path

import pytest

from lora_bridge.rewards import Answer, load_reward

SOURCE = """
import asyncio, fcntl, os, threading, time
from pathlib import Path

running = most = 0
full = asyncio.Event()

async def five_at_once(response):
    global running, most
    running += 1
    most = max(most, running)
    if running == 5:
        full.set()
    await full.wait()
    await asyncio.sleep(0.01)
    running -= 1
    return most

everyone = threading.Barrier(40)

async def in_a_thread(response):
    return await asyncio.to_thread(everyone.wait, 20)

async def act(response):
    await asyncio.sleep(0.05)
    if response == "waits":
        await asyncio.sleep(1000)
    elif response == "blocks":
        sum(range(10**12))
    elif response == "dies":
        os._exit(3)
    return float(response)

def meet(response):
    # The first call shows that the function is slow. The others end only when three processes have had one.
    Path(f"{os.getpid()}.pid").touch()
    time.sleep(2 if response == "first" else 0)
    while response != "first" and len(list(Path().glob("*.pid"))) < 3:
        time.sleep(0.05)
    return os.getpid()

def hangs_alone(response):
    # The first call is quick. The others hang until two of them have run at the same time.
    if response == "first":
        time.sleep(0.002)
    elif not Path("met").exists():
        with open("running", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                time.sleep(1000)
            except BlockingIOError:
                Path("met").touch()
    return 1
"""


@pytest.fixture(autouse=True)
def reward_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(SOURCE)


def scores_of(name, texts, timeout_seconds=60, **options):
    with closing(load_reward(f"mine.py:{name}", timeout_seconds=timeout_seconds, **options)) as reward:
        return reward.score([Answer("Q", text) for text in texts])


def test_async_calls_overlap_up_to_the_limit():
    assert {score.total for score in scores_of("five_at_once", "x" * 20, concurrency=5)} == {5}


def test_async_calls_that_block_in_threads_overlap_too():
    assert {score.total for score in scores_of("in_a_thread", "x" * 40)} == set(range(40))


def test_a_slow_function_gets_more_processes_up_to_the_limit():
    scores = scores_of("meet", ["first", *"x" * 30], concurrency=3)
    assert [score.error for score in scores] == [None] * 31
    assert len({score.total for score in scores}) == 3


def test_a_quick_function_that_hangs_on_some_answers_gets_more_processes():
    first, hung, *others = scores_of("hangs_alone", ["first", *"x" * 16], timeout_seconds=2)
    assert first.error is None
    assert "within 2 s" in hung.error
    assert any(score.error is None for score in others)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("waits", "within 1 s"), pytest.param("blocks", "within 1 s", marks=pytest.mark.slow), ("dies", "exit status 3")],
)
def test_one_async_call_does_not_take_the_others_with_it(fault, message):
    first, failed, *others = scores_of("act", ["0", fault, "1", "2"], timeout_seconds=1)
    assert message in failed.error
    assert [(score.total, score.error) for score in (first, *others)] == [(0, None), (1, None), (2, None)]
