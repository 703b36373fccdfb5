r"""Finds the \boxed{} answers of a text, and tells which of them belong together. It takes linear time."""

import re
from typing import NamedTuple

_TOKEN = re.compile(r"(?P<box>\\+(?:boxed|fbox)\s?\{)|\\+[{}]?|[{}]")
# These three values are Math-Verify's.
_ADJACENT_CHARS = 10
_NEARBY_CHARS = 70
_SEPARATOR = re.compile(r"\b(?:and|or)\b|[,;]")
_LIST_WORDS = re.compile(r"\\[a-zA-Z]+|\b(?:and|or)\b")
_PROSE = re.compile(r"[^\W\d_]{2}|\.\s")


class Box(NamedTuple):
    start: int
    end: int
    content: str


def find_boxes(text: str) -> list[Box] | None:
    """Returns the text's boxes in order, or None if the last one is never closed, as in an answer that is cut off."""
    boxes: list[Box] = []
    opening = None
    depth = 0
    for token in _TOKEN.finditer(text):
        if token["box"]:  # Of boxes within boxes, the innermost counts.
            opening = token
            depth = 1
        elif opening:
            is_escaped = len(token[0]) % 2 == 0
            depth += 0 if is_escaped else {"{": 1, "}": -1}.get(token[0][-1], 0)
            if depth == 0:
                boxes.append(Box(opening.start(), token.end(), text[opening.end() : token.end() - 1].strip()))
                opening = None
    return None if opening else boxes


def final_group(text: str, boxes: list[Box]) -> list[str]:
    """Returns the distinct contents of the last box and of those listed just before it, as two roots would be."""
    first = len(boxes) - 1
    while first > 0:
        gap = text[boxes[first - 1].end : boxes[first].start]
        if len(gap) >= _ADJACENT_CHARS and not (len(gap) < _NEARBY_CHARS and _SEPARATOR.search(gap)):
            break
        first -= 1
    return list(dict.fromkeys(box.content for box in boxes[first:] if box.content))


def ends_in_list(text: str, boxes: list[Box]) -> bool:
    """Tells whether only "and", "or" or a comma joins the last two boxes, so that neither is the answer alone."""
    if len(boxes) < 2:
        return False
    gap = text[boxes[-2].end : boxes[-1].start]
    return bool(_SEPARATOR.search(gap)) and not _PROSE.search(_LIST_WORDS.sub(" ", gap))
