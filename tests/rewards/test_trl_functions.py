"""Reward functions that were written for TRL's GRPOTrainer."""

from contextlib import closing
from pathlib import Path

import pytest

from lora_bridge.rewards import Answer, load_reward

SOURCE = """
import numpy

def text(completions, Topic, **kwargs):
    assert all(isinstance(completion, str) for completion in completions)
    values = [float(c.startswith("a") and c[0] == "a" and c[1:] == "b") for c in completions]
    return [value if topic == "on" else None for value, topic in zip(values, Topic)]

async def messages(prompts, completions, log_metric, log_extra):
    assert prompts[0][-1]["content"] == "Q" and completions[0][0]["role"] == "assistant"
    log_metric("size", len(completions))
    log_extra("seen", [completion[0]["content"] for completion in completions])
    return numpy.array([len(completion[-1]["content"]) for completion in completions])

def short(completions):
    return [1]

def detailed(response):
    return {"score": 1, "acc": numpy.float32(0.5), "pred": response, "seen": {(1, 2): 3}}
"""


@pytest.fixture(autouse=True)
def reward_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(SOURCE)


def scores_of(spec, answers):
    with closing(load_reward(spec, timeout_seconds=120)) as reward:
        return reward.score(answers)


ANSWERS = [Answer("Q", "ab", None, {"Topic": "on"}), Answer("Q", "", None, {"Topic": "off"})]


def test_text_and_messages_both_work_and_none_leaves_a_part_out():
    first, second = scores_of({"mine.py:text": 10, "mine.py:messages": 1}, ANSWERS)
    assert (first.total, first.error, first.parts) == (12, None, {"mine.py:text": 1, "mine.py:messages": 2})
    assert (second.total, second.error, second.parts) == (0, None, {"mine.py:messages": 0})
    assert first.info == {"mine.py:messages/size": 2, "mine.py:messages/seen": "ab"}


def test_an_answer_to_which_nothing_applies_is_not_trained_on():
    first, second = scores_of("mine.py:text", ANSWERS)
    assert first.error is None
    assert "none applies" in second.error


def test_a_list_of_the_wrong_length_is_an_error():
    assert all("for 2 completions" in score.error for score in scores_of("mine.py:short", ANSWERS))


def test_further_keys_are_kept():
    assert scores_of("mine.py:detailed", ANSWERS)[0].info == {
        "mine.py:detailed/acc": 0.5,
        "mine.py:detailed/pred": "ab",
        "mine.py:detailed/seen": "<dict>",
    }


@pytest.mark.slow
def test_the_rewards_that_come_with_trl():
    pytest.importorskip("trl")
    answers = [Answer("Q", text, r"$\frac{1}{3}$") for text in (r"<think>a</think>\boxed{\frac{2}{6}}", r"\boxed{2}")]
    names = [f"trl.rewards:{name}_reward" for name in ("accuracy", "think_format", "reasoning_accuracy")]
    right, wrong = scores_of(dict.fromkeys(names, 1), answers)
    assert (right.parts, right.error) == (dict.fromkeys(names, 1), None)
    assert (wrong.parts, wrong.error) == (dict.fromkeys(names, 0), None)
