"""Defines the `math` reward. SymPy can compute for ever on a sampled answer, so only a worker process imports this."""

import logging
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import sympy
from math_verify import parse, verify

from lora_bridge.rewards.boxes import Box, ends_in_list, final_group, find_boxes
from lora_bridge.rewards.checkers import marked_answer, reference_answer, tagged_answer
from lora_bridge.rewards.spelling import as_word, check_one_reading, is_spaced_numbers, plain_math

# math-verify's own timeouts would pass for wrong answers, and cannot stop C code. It warns when they are off.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_CLOSING_SENTENCE = re.compile(r"final answer is.{1,200}?I hope", re.IGNORECASE)
_ANSWER_IS = re.compile(r"answer(?: is)?:?", re.IGNORECASE)
_SENTENCE = re.compile(r"(?<![\\{\w])[^\W\d_]{2,} [^\W\d_]{2,}|\b[aA]nswer\b")
_SEVERAL_FORMULAS = re.compile(r"\$[^$]+\$[^$]+\$[^$]+\$|\\\(.+\\\).+\\\(.+\\\)")
# math-verify's defaults: the places to which it rounds floats, and those beyond which a difference is 0.
_FLOAT_PLACES = 6
_DIFFERENCE_DIGITS = 15
_MAX_PLACES = 10_000


def is_equivalent(response: str, label: str) -> bool:
    """Tells whether the response's final answer is mathematically equal to the label, according to math-verify."""
    return any(_response_matches(response, expected) for expected in _read_label(label))


def _response_matches(response: str, expected: str) -> bool:
    tagged = tagged_answer(response)
    text = response if tagged is None else tagged
    boxes = find_boxes(text)
    if boxes is None:
        return False
    marked = marked_answer(response)
    if boxes and marked == boxes[-1].content:
        return _boxes_match(text, boxes, expected)
    if not marked:
        return _prose_matches(response, expected)
    return _matches(marked, expected) or (bool(_SENTENCE.search(marked)) and _prose_matches(marked, expected))


@lru_cache(maxsize=4096)
def _read_label(label: str) -> tuple[str, ...]:
    """Returns the formulas that count as the label's final answer. Raises if it has none, or is ambiguous.

    There are two if words stand between its last boxes, since the earlier ones may be steps or parts of the answer.
    """
    answer = reference_answer(label)
    answers = [answer]
    boxes = find_boxes(label)
    if boxes and answer == boxes[-1].content:
        listed = ", ".join(map(plain_math, final_group(label, boxes)))
        answers = [listed] if ends_in_list(label, boxes) else [listed, answer]
    else:
        check_one_reading(answer)
    formulas = tuple(filter(_parse_formula, dict.fromkeys(map(plain_math, answers))))
    if not formulas:
        raise ValueError(f"math-verify cannot read the label {label[-80:]!r}")
    return formulas


def _boxes_match(text: str, boxes: list[Box], expected: str) -> bool:
    closing = _CLOSING_SENTENCE.search(text, boxes[-1].end)
    if closing and (found := _parse(closing[0])):
        return _are_equal(_parse_formula(expected), found)
    group = final_group(text, boxes)
    if len(group) > 1 and _matches(", ".join(map(plain_math, group)), expected):
        return True
    # Half of a list is wrong, but an earlier box may also be a step on the way, or the same value in another form.
    final = group if ends_in_list(text, boxes) else [boxes[-1].content]
    return bool(final) and all(_matches(answer, expected) for answer in final)


def _prose_matches(text: str, expected: str) -> bool:
    """Tells whether the answer that math-verify finds in `text` equals `expected`.

    An answer in words, such as "no solution", is compared here, since math-verify finds no words.
    """
    if (word := as_word(expected)) and (said := as_word(plain_math(_ANSWER_IS.split(text)[-1]))):
        return said == word
    return _are_equal(_parse_formula(expected), _parse(text))


def _matches(answer: str, expected: str) -> bool:
    answer = plain_math(answer)
    if as_word(expected) and as_word(answer):
        return as_word(expected) == as_word(answer)
    if is_spaced_numbers(answer):
        return answer == expected
    return _are_equal(_parse_formula(expected), _parse_formula(answer))


def _parse(text: str) -> list[Any]:
    return parse(text, parsing_timeout=None)


@lru_cache(maxsize=4096)
def _parse_formula(latex: str) -> list[Any]:
    if _SEVERAL_FORMULAS.search(latex):  # As in "$1$ or $2$".
        latex = re.sub(r"(?<!\\)\$|\\[()]", " ", latex)
    return _parse(f"\\boxed{{{latex.strip('$')}}}") if latex else []


def _are_equal(expected: list[Any], found: list[Any]) -> bool:
    """Compares two results of `parse`. math-verify's tolerances are absolute, so they are tightened for tiny values."""
    if not verify(expected, found, timeout_seconds=None):
        return False
    values = [value for item in (*expected, *found) for value in _numbers_in(item)]
    terms = [term for value in values for term in sympy.preorder_traversal(value)]
    float_places = max([_FLOAT_PLACES, *(_first_decimal_place(value) + 2 for value in values)])
    digits = max([_DIFFERENCE_DIGITS, *(_first_decimal_place(term) + 10 for term in terms)])
    if (float_places, digits) == (_FLOAT_PLACES, _DIFFERENCE_DIGITS):
        return True
    return verify(expected, found, float_rounding=float_places, numeric_precision=digits, timeout_seconds=None)


def _numbers_in(item: Any) -> Iterator[sympy.Expr]:
    """Yields the largest parts of a parsed answer that have no variable in them."""
    if isinstance(item, sympy.MatrixBase):
        for entry in item.flat():
            yield from _numbers_in(entry)
    elif isinstance(item, sympy.Expr) and item.is_number:
        yield item
    elif isinstance(item, sympy.Basic):
        for part in item.args:
            yield from _numbers_in(part)


def _first_decimal_place(number: sympy.Basic) -> int:
    """Returns the place of the first digit that is not 0, such as 3 for 0.002, or 0 if the number is not small."""
    try:
        size = abs(number.evalf(5))
        return min(math.ceil(-sympy.log(size) / math.log(10)), _MAX_PLACES) if 0 < size < 1 else 0
    except (AttributeError, ArithmeticError, TypeError, ValueError):  # It has no value, as 0/0 or an integral's limits.
        return 0


# The first parse builds the grammar's tables. Done here, that does not count against an answer's time.
is_equivalent("The answer is $0.5$.", r"\frac{1}{2}")
