"""Prepares a label or an answer for Math-Verify, which would read `1 234` as a sum and `no` as a product."""

import re
from decimal import Decimal

_WRAPPED = re.compile(r"(\*{1,3}|_{2}|`|\${1,2})((?:(?!\1).)+)\1|\\\(((?:(?!\\\)).)+)\\\)", re.DOTALL)
_MAX_WRAPPERS = 4
_FULL_STOP = re.compile(r"(?<!\.)(?<!\\right)\.$")
_SCIENTIFIC = re.compile(r"-?\d+(\.\d+)?[eE][-+]\d{1,3}")
_SPACE = r"(?:[ \u00a0\u2009\u202f]|\\[, ])"
_GROUPED = re.compile(rf"-?[1-9]\d{{0,2}}(?:(?:{_SPACE}|['\u2019_])\d{{3}})+(?:\.\d+)?")
_MIXED_NUMBER = re.compile(r"(-?\d+) (\d+)/(\d+)")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}(?!\d)")
_DECIMAL_COMMA = re.compile(rf"-?(?:\d+|\d{{1,3}}(?:(?:\.|{_SPACE})\d{{3}})+),\d+ ?%?")
_SPACED_NUMBERS = re.compile(r"-?[\d.]+(?:\s+[\d.]+)+")
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}")
_TWO_LETTER_WORDS = "am|an|as|at|be|do|go|he|hi|if|in|is|it|me|no|of|oh|ok|on|or|so|to|up|us|we"
# Products of variables that are commonly written without a sign. Any other run of letters is a word.
_VARIABLES = re.compile(rf"(?!{_TWO_LETTER_WORDS})[a-z]{{2}}|[abc]{{3}}|[b-df-hj-np-tv-z]{{3}}|.")


def plain_math(text: str) -> str:
    """Removes Markdown's emphasis, math delimiters and a full stop, and writes a number in plain digits."""
    for _ in range(_MAX_WRAPPERS):
        text = _FULL_STOP.sub("", text.strip())
        if not (wrapped := _WRAPPED.fullmatch(text)):
            break
        text = wrapped[2] or wrapped[3]
    if _SCIENTIFIC.fullmatch(text):  # A float column prints so; in LaTeX this e is Euler's.
        return format(Decimal(text), "f")
    if mixed := _MIXED_NUMBER.fullmatch(text):
        return mixed.expand(r"\1\\frac{\2}{\3}")
    return re.sub(r"[^-\d.]", "", text) if _GROUPED.fullmatch(text) else text


def is_spaced_numbers(text: str) -> bool:
    """Tells whether `text` is numbers with only spaces between them, which Math-Verify would add up."""
    return bool(_SPACED_NUMBERS.fullmatch(text))


def check_one_reading(label: str) -> None:
    """Raises if the label is ambiguous between one number and a list, as "2,5" is.

    A comma inside LaTeX's math delimiters is not ambiguous: it always makes a list.
    """
    could_be_decimal = _DECIMAL_COMMA.fullmatch(label.strip()) and not _THOUSANDS.match(label.strip())
    if could_be_decimal or is_spaced_numbers(plain_math(label)):
        raise ValueError(
            f"the label {label[-80:]!r} could be one number or a list. Write a number as 2.5, and a list as '2, 5'"
        )


def as_word(text: str) -> str | None:
    """Returns the letters of `text` in lower case if it is words alone, such as "No solution", or else None."""
    letters = "".join(_TEXT_COMMAND.sub(r"\1", text).split()).removesuffix(".")
    return letters.casefold() if letters.isalpha() and not _VARIABLES.fullmatch(letters) else None
