"""Defines the built-in rewards that only scan text. Each takes linear time, so they run in the trainer's process."""

import re
import zlib
from fractions import Fraction

from lora_bridge.rewards.boxes import find_boxes

# A minus after a digit or a bracket is a subtraction, not a sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:/\d+)?")
# A Markdown heading may start with a number too, but goes on after it, and is not the last line.
_HASH_MARK = re.compile(rf"####[ *]{{0,8}}((?>{_NUMBER.pattern}))[ \t\r*.%]*+$", re.MULTILINE)
_HASH_MARK_WITH_MORE = re.compile(rf"####[ *]{{0,8}}(?P<number>(?>{_NUMBER.pattern}))(?![.):] +\S)(?P<more>.*)")
_WORDS = re.compile(r"[*%,]*\s+\(?[^\W\d]{2}")
_MAX_DIGITS = 1000


def gsm8k(response: str, label: str) -> bool:
    """Tells whether the label equals the last number of the marked answer or, with no mark, of the whole response."""
    unmarked = "" if find_boxes(response) is None else response  # An answer that is cut off in a box is wrong.
    return last_number(marked_answer(response) or unmarked, label)


def last_number(response: str, label: str) -> bool:
    """Tells whether the last number in the response equals the label. Raises if the label is not a number."""
    expected = _parse_number(_plain_numbers(reference_answer(label)))
    if expected is None:
        raise ValueError(f"the label {label[-80:]!r} is not a number, nor ends in '#### NUMBER'. Try the math reward")
    numbers = _NUMBER.findall(_plain_numbers(response))
    return bool(numbers) and _parse_number(numbers[-1]) == expected


def exact_match(response: str, label: str) -> bool:
    """Tells whether the response, or its marked answer, is exactly the label."""
    return bool(response) and label.strip() in (response, marked_answer(response))


def has_format(response: str) -> bool:
    """Tells whether the response marks a final answer, right or wrong."""
    return bool(marked_answer(response))


def checksum(completion: str) -> float:
    """Returns a hash of the completion in [0, 1), so that even an untrained model's answers get unequal rewards."""
    return zlib.crc32(completion.encode(errors="replace")) / 2**32


def marked_answer(text: str) -> str | None:
    r"""Returns the final answer that the text marks as such, or None.

    That is the content of the last <answer> tags, else the later of `#### NUMBER` and \boxed{}, else what follows a
    #### on the last line.
    """
    if (inside := tagged_answer(text)) is not None:
        return _last_boxed(inside) or inside
    boxes = find_boxes(text)
    boxed = boxes[-1].content if boxes else None
    plain = _plain_numbers(text[boxes[-1].start :] if boxes and boxed else text)
    if numbers := _HASH_MARK.findall(plain):
        return numbers[-1]
    if not boxed and (mark := _HASH_MARK_WITH_MORE.search(plain.rstrip().rpartition("\n")[2])):
        return mark["number"] if _WORDS.match(mark["more"]) else (mark["number"] + mark["more"]).rstrip("*.")
    return boxed


def tagged_answer(text: str) -> str | None:
    """Returns the content of the last <answer> tags, or None."""
    _, opened, rest = text.rpartition("<answer>")
    return rest.partition("</answer>")[0].strip() if opened and "</answer>" in rest else None


def reference_answer(label: str) -> str:
    """Extracts the final answer from a label, which in many data sets is a whole worked solution."""
    if "####" in label and "\n" not in (last := label.rpartition("####")[2].strip()):
        return last
    return _last_boxed(label) or label.strip()


def _last_boxed(text: str) -> str | None:
    boxes = find_boxes(text)
    return boxes[-1].content if boxes else None


def _plain_numbers(text: str) -> str:
    """Removes currency signs, and rewrites LaTeX's thousands separators and fractions as plain text."""
    text = re.sub(r"\\?[$€£]|\\!", "", text).replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"(?<=\d)(?:\{,\}|\\,|[\u2009\u202f])(?=\d{3})", ",", text)
    return re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)


def _parse_number(number: str) -> Fraction | None:
    if len(number) > _MAX_DIGITS or not _NUMBER.fullmatch(number):
        return None
    numerator, _, denominator = number.replace(",", "").partition("/")
    divisor = int(denominator or 1)
    return Fraction(numerator) / divisor if divisor else None
