"""Reads a chat template's source, and fixes the date that it prints."""

import json
import re
from datetime import date
from pathlib import Path

from lora_bridge.errors import UserError

# Templates that print today's date get this one, or the data would change overnight and a run could not resume.
DEFAULT_TODAY = "2026-01-01"
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MAX_TEMPLATE_BYTES = 1 << 20


def read_template_file(name: str) -> str:
    """Returns the text of the file that `data.chat_template` names."""
    try:
        with Path(name).expanduser().open("rb") as file:
            content = file.read(_MAX_TEMPLATE_BYTES + 1)
        if len(content) > _MAX_TEMPLATE_BYTES:
            raise UserError(f"data.chat_template: {name} is over the limit of 1 MiB. Give the path of a .jinja file.")
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except (OSError, UnicodeError, RuntimeError) as error:
        raise UserError(f"data.chat_template: cannot read it ({error}). Give the path of a .jinja file.") from None


def with_fixed_date(source: str, today: object) -> str:
    """Replaces each `strftime_now(...)` in a template's source with the date `today` in that format."""
    try:
        day = date.fromisoformat(str(today))
    except ValueError:
        raise UserError(f"data.template_args.today is {today!r}. Write a date such as {DEFAULT_TODAY}.") from None
    source = _CLOCK.sub(lambda call: call[1] + day.strftime(call[2]) + call[1], source)
    if "strftime_now(" in source:
        raise UserError(
            "The chat template reads the clock with a computed format, so the data would change from day to day. "
            "Set data.chat_template to a copy that gives strftime_now a plain string."
        )
    return source
