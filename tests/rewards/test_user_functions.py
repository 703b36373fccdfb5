import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy
import pytest

from lora_bridge.errors import UserError
from lora_bridge.rewards import Answer, load_reward

SOURCE = """
import fcntl, multiprocessing, os, re, signal, subprocess, sys

def ours(prompt, response, completion, label, fields, scale=2):
    print("Printing does not disturb the exchange.")
    assert (prompt, response, completion, label) == ("Q", "é", "<think>a</think>é", "L")
    assert "RANK" not in os.environ and "torch" not in sys.modules
    return scale * sum(fields["numbers"])

def compute_score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
    assert not kwargs
    return {"score": extra_info["points"] * (solution_str in ground_truth[data_source]), "pred": solution_str}

async def length(response):
    return len(response)

def evaluate(response):
    return eval(response)

def hang():
    # The lock is free again only when the child is gone.
    with open("child.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.Popen(["sleep", "120"], stdout=lock)
    hang_in_c()

def hang_in_c(then=lambda: None):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    then()
    sum(range(10**11))

def start_children():
    for leaves_the_group in (False, True):
        subprocess.Popen(["sleep", "120"], start_new_session=leaves_the_group)
    return 0

def status_of_fork(action):
    if (pid := os.fork()) == 0:
        return action()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

def square(number):
    return number**2

def in_pool(response):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(square, [int(response)])

def misnamed(answers):
    return [0]
"""


@pytest.fixture(autouse=True)
def reward_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(SOURCE, encoding="utf-8")


def test_our_signature_from_a_file_that_imports_its_neighbour(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    Path("mes données").mkdir()
    Path("mine.py").rename("mes données/neighbour.py")
    Path("mes données/math.py").write_text("from neighbour import ours")
    with closing(load_reward("mes données/math.py:ours", timeout_seconds=60)) as reward:
        (score,) = reward.score([Answer("Q", "<think>a</think>é", "L", {"numbers": numpy.array([1, 2])})])
        assert (score.total, score.error, reward.needs_label) == (6, None, True)


def test_verl_signature_and_a_coroutine_from_a_module():
    row = {"data_source": "quiz", "reward_model": {"ground_truth": {"quiz": ["yes"]}}, "extra_info": {"points": 5}}
    with closing(load_reward({"mine:compute_score": 1, "mine:length": -0.5}, timeout_seconds=60)) as reward:
        scores = reward.score([Answer("Q", text, "unused", row) for text in ("yes", "no")])
    assert [(score.total, score.error) for score in scores] == [(3.5, None), (-1, None)]


def test_each_failure_stays_with_its_answer():
    failures = {
        "1 / 0": "ZeroDivisionError: division by zero",
        "float('nan')": "returned nan",
        "-float('inf')": "returned -inf",
        "None": "returned None",
        "'1'": "not a number",
        "sys.exit(3)": "SystemExit",
        "os._exit(3)": "died (exit status 3)",
    }
    texts = [text for number, failure in enumerate(failures) for text in (failure, str(number))]
    with closing(load_reward("mine.py:evaluate", timeout_seconds=60)) as reward:
        scores = reward.score([Answer("Q", text) for text in texts])
    assert not reward.needs_label
    assert [(score.total, score.error) for score in scores[1::2]] == [(number, None) for number in range(7)]
    for score, message in zip(scores[::2], failures.values(), strict=True):
        assert message in score.error
        assert (score.total, score.parts) == (0, {})


def test_a_hang_in_c_is_ended_with_its_children_and_grading_goes_on():
    with closing(load_reward("mine.py:evaluate", timeout_seconds=1.5, concurrency=1)) as reward:
        before, hung, after = reward.score([Answer("Q", text) for text in ("os.getpid()", "hang()", "7")])
    assert "no result within 1.5 s" in hung.error
    assert (after.total, after.error) == (7, None)
    with pytest.raises(ProcessLookupError):
        os.kill(int(before.total), 0)
    wait_for_lock = "import fcntl; fcntl.flock(open('child.lock'), fcntl.LOCK_EX)"
    subprocess.run([sys.executable, "-c", wait_for_lock], check=True, timeout=30)


def test_close_ends_the_worker():
    reward = load_reward("mine.py:evaluate", timeout_seconds=60)
    (score,) = reward.score([Answer("Q", "os.getpid()")])
    reward.close()
    reward.close()
    with pytest.raises(ProcessLookupError):
        os.kill(int(score.total), 0)


@pytest.mark.parametrize(("action", "status"), [("1 / 0", 1), ("sys.exit(3)", 3), ("9", 0)])
def test_a_fork_that_leaves_the_function_exits(action, status):
    with closing(load_reward("mine.py:evaluate", timeout_seconds=20)) as reward:
        scores = reward.score([Answer("Q", f"status_of_fork(lambda: {action})"), Answer("Q", "7")])
    assert [(score.total, score.error) for score in scores] == [(status, None), (7, None)]


def test_a_spawn_pool_can_import_the_rewards_file():
    Path("mine.py").rename("my reward.v2.py")
    with closing(load_reward("my reward.v2.py:in_pool", timeout_seconds=60)) as reward:
        (score,) = reward.score([Answer("Q", "3")])
    assert (score.total, score.error) == (9, None)


@pytest.mark.parametrize("last_answer", ["0", "hang_in_c(lambda: os.kill(os.getppid(), 9))"])
def test_neither_the_worker_nor_its_children_outlive_a_killed_trainer(last_answer):
    trainer = (
        "import os\n"
        "from lora_bridge.rewards import Answer, load_reward\n"
        "reward = load_reward('mine.py:evaluate', timeout_seconds=600)\n"
        f"scores = reward.score([Answer('Q', 'start_children()'), Answer('Q', {last_answer!r})])\n"
        "assert not scores[0].error\n"
        "os.kill(os.getpid(), 9)"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    # They all share the output's pipe, so this returns only when all are gone.
    result = subprocess.run([sys.executable, "-c", trainer], env=environment, capture_output=True, timeout=60)
    assert result.returncode == -signal.SIGKILL, result.stderr


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("gsm8", "Did you mean 'gsm8k'"),
        ("mine.py", "file.py:function"),
        ({}, "always be 0"),
        ({"math": float("nan")}, "finite number"),
        ("absent.py:f", "no file .*absent.py"),
        ("absent:f", "No module named 'absent'"),
        ("mine.py:compute_scor", "Did you mean 'compute_score'"),
        ("mine.py:misnamed", "parameter 'answers'"),
        ("mine.py:hang", "nothing to grade"),
        ("broken.py:f", r"KeyError: 'x' \(.*broken.py, line 2\)"),
    ],
)
def test_a_bad_spec_is_refused_at_load(spec, message):
    Path("broken.py").write_text("\n{}['x']\n")
    with pytest.raises(UserError, match=message):
        load_reward(spec, timeout_seconds=60)
