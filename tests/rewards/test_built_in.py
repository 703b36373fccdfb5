import pytest

from lora_bridge.rewards import Answer, Score, load_reward

HARMONY = "<|start|>user<|message|>Q<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>Perhaps 1."
FINAL = "<|channel|>final<|message|>"
QWEN = "<|im_start|>user\nThink in <think> tags.<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("prompt", "completion", "response"),
    [
        (HARMONY, f"{ANALYSIS}<|end|><|start|>assistant{FINAL}2", "2"),
        (HARMONY, f"{FINAL}2<|end|><|start|>assistant{ANALYSIS}", "2"),
        (HARMONY, "<|channel|>final <|constrain|>json<|message|>2", "2"),
        (HARMONY, ANALYSIS, ""),
        (HARMONY, "1", ""),
        (HARMONY + ANALYSIS, " Or 3.", ""),
        (HARMONY + FINAL, "2", "2"),
        (f"{HARMONY}{FINAL}1<|end|>{HARMONY}", ANALYSIS, ""),
        ("Q", f"{ANALYSIS}<|end|><|start|>assistant{FINAL}2", "2"),
        (QWEN, "<think>\n1\n</think>\n\n2", "2"),
        (QWEN, "<think>\n1", ""),
        (QWEN, "<think>1</think>2<think>3", ""),
        (QWEN, "2", "2"),
        (QWEN + "<think>\n", "1\n</think>\n\n2", "2"),
        (QWEN + "<think>\n", "1", ""),
        (QWEN + "<think>\nWell,", " 1", ""),
        (QWEN + "<think>\n\n</think>\n\n", "2", "2"),
        ("Use <think> tags. Q", "2", "2"),
        ("Q\nAssistant: <think>", "1", ""),
        (QWEN, "2<|reserved_200013|>", "2"),
    ],
)
def test_only_the_final_response_is_graded(prompt, completion, response):
    assert Answer(prompt, completion).response == response


@pytest.mark.parametrize(
    ("name", "completion", "label", "expected"),
    [
        ("gsm8k", "So #### 18\nThat took 3 steps.", "9 * 2 = 18\n#### 18", 1),
        ("gsm8k", "It is 18.\n#### 17", "18", 0),
        ("gsm8k", "#### 1. Add them\nWe get 18.", "18", 1),
        ("gsm8k", "#### 12. Add them\nWe get 18.", "18", 1),
        ("gsm8k", r"\boxed{\$1{,}200.00} in 3 days", "#### 1,200", 1),
        ("gsm8k", "#### 2 ways to see it\nSo \\boxed{18}", "18", 1),
        ("gsm8k", "#### 2\nSo \\boxed{18}", "18", 1),
        ("gsm8k", "\\boxed{17}, or rather\n#### 18", "18", 1),
        ("gsm8k", "#### 18 eggs in 3 days", "18", 1),
        ("format", "#### 2 ways to see it\nI know neither.", "18", 0),
        ("gsm8k", "<think>#### 18", "18", 0),
        ("gsm8k", r"\boxed{18}. No, it is \boxed{", "18", 0),
        ("last_number", "#### 18 in 3 steps", "18", 0),
        ("last_number", "She has $1,234,567.", "1234567", 1),
        ("last_number", "1,2,3", "3", 1),
        ("last_number", "It is -$5", "-5", 1),
        ("last_number", "It is -5", "5", 0),
        ("last_number", "8-5", "5", 1),
        ("last_number", "About .50", "1/2", 1),
        ("last_number", "Hmm...5", "5", 1),
        ("last_number", r"\frac{1}{2}", "2", 0),
        ("last_number", "1/0", "0", 0),
        ("last_number", "No idea", "0", 0),
        ("last_number", "9007199254740993", "9007199254740992", 0),
        ("exact_match", " Paris\n", "Paris", 1),
        ("exact_match", "I say <answer> Paris </answer>", "Paris", 1),
        ("exact_match", "paris", "Paris", 0),
        ("exact_match", "7", "007", 0),
        ("exact_match", "<think>", "", 0),
        ("format", r"So \boxed{\frac{1}{2}}.", None, 1),
        ("format", "#### 3", None, 1),
        ("format", r"\boxed{}", None, 0),
        ("format", r"\boxed{\frac{1}{2}", None, 0),
        ("format", r"<think>\boxed{1}</think>1", None, 0),
    ],
)
def test_text_checkers(name, completion, label, expected):
    scores = load_reward(name, timeout_seconds=10).score([Answer("Q", completion, label)])
    assert scores == [Score(expected, {name: expected})]


@pytest.mark.parametrize(
    "piece", ["9", "1,000", "#", "#### 1. ", "\\boxed{", "<|", "<|channel|>final ", "\\frac{1", "{", "\\"]
)
def test_a_long_degenerate_answer_is_just_wrong(piece):
    reward = load_reward(dict.fromkeys(["gsm8k", "last_number", "exact_match"], 1), timeout_seconds=10)
    (score,) = reward.score([Answer("Q", piece * 50_000, "7")])
    assert (score.total, score.error) == (0, None)


def test_a_weighted_sum_keeps_its_parts():
    reward = load_reward({"gsm8k": 2, "format": 0.25}, timeout_seconds=10)
    assert reward.score([Answer("Q", text, "3") for text in ("#### 3", "3", "#### 4")]) == [
        Score(2.25, {"gsm8k": 1, "format": 1}),
        Score(2, {"gsm8k": 1, "format": 0}),
        Score(0.25, {"gsm8k": 0, "format": 1}),
    ]
    assert reward.needs_label
    assert not load_reward("format", timeout_seconds=10).needs_label


def test_a_label_that_cannot_be_used_is_an_error_not_a_wrong_answer():
    reward = load_reward({"gsm8k": 1, "format": 1}, timeout_seconds=10)
    missing, symbolic = reward.score([Answer("Q", "#### 2", None), Answer("Q", "#### 2", r"\sqrt{2}")])
    assert missing == Score(0, {"format": 1}, "gsm8k: the row has no label")
    assert "is not a number" in symbolic.error
