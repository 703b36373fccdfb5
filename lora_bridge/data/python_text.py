"""Parses a list or dict as Python or NumPy prints it, which is how `DataFrame.to_csv` saves one. Nothing is run."""

import ast
import json
import re
import warnings
from typing import Any

# Strings are matched first and kept, so that only the text between them is rewritten.
_NUMPY_SPELLINGS = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
    r"""|(?P<gap>(?<=[\d}\])'"])\s++(?=[-\d{\['"]|array\())"""
    r"""|(?P<nan>\bnan\b)"""
    r"""|\barray(?=\()|,\s*+dtype=(?:object|\w+|'[^']*')(?=\))"""
)


def _as_python(match: re.Match[str]) -> str:
    if match["string"]:
        return match["string"]
    if match["gap"]:  # NumPy prints no commas between an array's items.
        return ", "
    return "None" if match["nan"] else ""


def parse_python_text(text: str) -> list[Any] | dict[str, Any] | None:
    """Returns the list or dict that `text` spells, or None if it spells anything that JSON could not hold."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # An unknown escape stays as it is written.
            value = ast.literal_eval(_NUMPY_SPELLINGS.sub(_as_python, text.strip()))
        # This turns tuples into lists, and refuses the `...` of an array that was printed in part.
        return json.loads(json.dumps(value))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
