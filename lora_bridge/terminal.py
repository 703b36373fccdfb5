"""Prints text so that a terminal shows it and does not obey it.

Messages quote rows, model output, reward errors and server replies. An escape code in those could clear the screen,
rewrite earlier lines or set the clipboard.
"""

import re
import sys
from typing import TextIO

# Control codes other than tab and newline, the marks that reorder a line, and lone surrogates, which cannot be encoded.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""Returns `text` with each control code spelt as Python spells it, such as \x1b."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def show(text: str, *, file: TextIO | None = None, end: str = "\n") -> None:
    """Prints a line, to standard output by default. It is one write, so that the lines of several ranks do not mix."""
    encoding = getattr(file or sys.stdout, "encoding", None) or "utf-8"
    line = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    print(line + end, end="", file=file, flush=True)
