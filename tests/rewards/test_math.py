from contextlib import closing

import pytest

from lora_bridge.rewards import Answer, Score, load_reward


@pytest.fixture(scope="module")
def score():
    with closing(load_reward("math", timeout_seconds=60)) as reward:
        yield lambda completion, label: reward.score([Answer("Q", completion, label)])[0]


EQUIVALENCE = [
    (r"So \boxed{0.5}", r"\frac{1}{2}", 1),
    (r"\boxed{(x+1)^2}", r"Expanding gives $\boxed{x^2+2x+1}$.", 1),
    (r"\boxed{\{2, 1\}}", r"$\{1, 2\}$", 1),
    (r"\boxed{(1, 2]}", "[1, 2]", 0),
    ("The answer is 1,200.", "600 * 2\n#### 1,200", 1),
    ("#### 18\nin 3 steps", "18.0", 1),
    (r"\boxed{3}", "4", 0),
    (r"<think>\boxed{4}", "4", 0),
    (r"\boxed{\frac{}", "4", 0),
    (r"\boxed{\begin{pmatrix}1\\{2}\end{pmatrix}}", r"\begin{pmatrix}1\\2\end{pmatrix}", 1),
]
SEVERAL_BOXES = [
    (r"So $x = \boxed{7}$ or $x = \boxed{-3}$.", "-3, 7", 1),
    (r"\boxed{7}, \boxed{-3}", r"The roots are $\boxed{-3}$ and $\boxed{7}$.", 1),
    (r"\boxed{7}", r"The roots are $\boxed{-3}$ and $\boxed{7}$.", 0),
    (r"\boxed{5}", r"So x = \boxed{3}, and the total is \boxed{5}.", 1),
    (r"\boxed{3}", r"So x = \boxed{3}, and the total is \boxed{5}.", 0),
    (r"\boxed{3, 5}", r"So x = \boxed{3}, and the total is \boxed{5}.", 1),
    (r"\boxed{7, -3}", "$-3$ or $7$", 1),
    (r"\boxed{3} cats and \boxed{8} dogs", "3, 8", 1),
    (r"\boxed{1}, \boxed{234}", "1234", 0),
    (r"\boxed{1}, \boxed{234}", "234, 1", 1),
    (r"\boxed{6} \text{ or } \boxed{7}", "7", 0),
    (r"\boxed{0.25} or \boxed{\frac{1}{4}}", "1/4", 1),
    (r"\boxed{7}, \boxed{7}", "7", 1),
    (r"We get \boxed{6}, and one more is \boxed{7}.", "7", 1),
    (r"First \boxed{1}, no: \boxed{2\sqrt{2}}", r"\sqrt{8}", 1),
    (r"First \boxed{1}, no: \boxed{2\sqrt{2}}", "1", 0),
    (r"The tax is \boxed{6}. The final answer is $66$. I hope it is correct.", "66", 1),
    (r"It is \boxed{8}. Wait, it is \boxed{1", "8", 0),
    (r"\boxed{8}, no: \boxed{}", "8", 0),
]
DRESSED = [
    ("<answer>**31**</answer>", "31", 1),
    ("<answer>**31**</answer>", "13", 0),
    (r"<answer> `\(\frac{1}{2}\)`. </answer>", "0.5", 1),
    ("<answer>The total is 31.</answer> in 4 steps", "31", 1),
    (r"\boxed{2*3*5}", "30", 1),
    (r"\fbox{31} in 4 steps", "31", 1),
]
TINY = [
    (r"\boxed{3^{-50}}", "3^{-51}", 0),
    (r"\boxed{9^{-25}}", r"\frac{1}{3^{50}}", 1),
    (r"\boxed{1 - 2^{-900}}", "1 - 2^{-901}", 0),
    (r"\boxed{(1, 3^{-50})}", "(1, 3^{-51})", 0),
    (r"\boxed{x = 3^{-50}}", "3^{-51}", 0),
    (r"\boxed{0.0000002}", "1e-07", 0),
    (r"\boxed{0.0000002}", "0", 0),
    (r"\boxed{10^{-7}}", "1e-07", 1),
    (r"\boxed{1.6 \times 10^{-19}}", r"16 \cdot 10^{-20}", 1),
    (r"\boxed{1.6 \times 10^{-19}}", "1.6E-19", 1),
    (r"\boxed{1.7 \times 10^{-19}}", r"1.6 \times 10^{-19}", 0),
    (r"\boxed{0.000333}", r"\frac{1}{3000}", 1),
]
SPELLINGS = [
    (r"\boxed{0.00001}", "1e-05", 1),
    (r"\boxed{25}", "025", 1),
    (r"\boxed{12500}", "12 500", 1),
    (r"\boxed{12500}", "12\N{NO-BREAK SPACE}500", 1),
    (r"\boxed{512}", "12 500", 0),
    (r"\boxed{12\,500}", "12,500", 1),
    (r"\boxed{12 50}", "62", 0),
    (r"\boxed{2.5}", "2 1/2", 1),
    (r"\boxed{-2.5}", "-2 1/2", 1),
    (r"\boxed{5, 2}", "$2,5$", 1),
    (r"\boxed{5, 3, 2}", "2,3,5", 1),
    (r"\boxed{ten}", "net", 0),
    (r"\boxed{\text{No.}}", "no", 1),
    ("The answer is **yes**.", "Yes", 1),
    ("The answer is no.", "Yes", 0),
    (r"\boxed{yx}", "xy", 1),
    (r"\boxed{xa}", "ax", 1),
    (r"\boxed{vu}", "uv", 1),
    (r"\boxed{ta}", "at", 1),
    (r"\boxed{on}", "no", 0),
    ("The answer is up.", "Up", 1),
]


@pytest.mark.parametrize(("completion", "label", "expected"), EQUIVALENCE + SEVERAL_BOXES + DRESSED + TINY + SPELLINGS)
def test_score(completion, label, expected, score):
    assert score(completion, label) == Score(expected, {"math": expected})


@pytest.mark.parametrize("label", ["2,5", "0,125", "-1,2345", "1.234,5", "1 234,5", "12,5 %", "12 50"])
def test_a_label_with_two_readings_is_an_error_that_names_it(label, score):
    assert f"the label {label!r} could be one number or a list" in score(r"\boxed{2.5}", label).error


def test_an_empty_label_is_an_error(score):
    assert "cannot read the label" in score("1", " ").error
