"""Defines the `math` reward. SymPy can compute for ever on a sampled answer, so only a worker process imports this."""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

from lora_bridge.rewards.checkers import marked_answer, reference_answer

# math-verify's own timeouts would pass for wrong answers, and cannot stop C code. It warns when they are off.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def is_equivalent(response: str, label: str) -> bool:
    """Tells whether the response's final answer is mathematically equal to the label, according to math-verify."""
    expected = _parse_expression(reference_answer(label))
    if not expected:
        raise ValueError(f"math-verify cannot read the label {label[-80:]!r}")
    marked = marked_answer(response)
    found = _parse_expression(marked) if marked else parse(response, parsing_timeout=None)
    return verify(expected, found, timeout_seconds=None)


@lru_cache(maxsize=4096)
def _parse_expression(latex: str) -> list[Any]:
    if re.fullmatch(r"-?\d+(\.\d+)?e[-+]\d{1,3}", latex):  # A float column prints so; in LaTeX this e is Euler's.
        latex = format(Decimal(latex), "f")
    return parse(f"\\boxed{{{latex.strip('$')}}}", parsing_timeout=None) if latex else []


# The first parse builds the grammar's tables. Done here, that does not count against an answer's time.
is_equivalent("The answer is $0.5$.", r"\frac{1}{2}")
