"""The calculator and the environment that the shipped recipes use."""

import pytest

from lora_bridge.data.generated import generated_rows
from lora_bridge.examples.boxes import Boxes
from lora_bridge.examples.calculator import calculate


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        (" comb(10, 3) * 2^5 / 7", "3840/7 = 548.571428571"),
        ("0.1 + 0.2 - 3 / 10", "0"),
        ("2**-2", "1/4 = 0.25"),
        ("-7 // 2 + 3**40 % 5", "-3"),
        ("sqrt(2) * cos(pi)", "-1.41421356237"),
        ("1.01**365", "37.7834343329"),
        ("cos(0.01)**1000", "0.951228631789"),
        ("pi**2", "9.86960440109"),
    ],
)
def test_the_calculator_is_exact_where_it_can_be(expression, result):
    assert calculate(expression) == result


@pytest.mark.parametrize("expression", ["9**9**9", "factorial(10**9)", "__import__('os')", "'a' * 9", "pi.real"])
def test_the_calculator_does_only_arithmetic_of_a_bounded_size(expression):
    with pytest.raises((ValueError, OverflowError), match=r"not arithmetic|too large"):
        calculate(expression)


def test_a_box_pays_only_after_it_has_been_opened():
    row = generated_rows("generated:boxes", "test")[0]
    assert row["answer"] not in row["question"]
    guesser, asker = Boxes(row), Boxes(row)
    assert (guesser.step(row["answer"]), guesser.reward()) == (None, 0)
    assert row["answer"] in asker.step(f"Open box {row['box']}.")
    assert (asker.step(f"A {row['answer']}."), asker.reward()) == (None, 1)
