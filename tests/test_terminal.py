"""Escape codes in users' text never reach the terminal."""

import io
import sys
import unicodedata

from lora_bridge import UserError
from lora_bridge.cli.reporting import report_error
from lora_bridge.console import log
from lora_bridge.terminal import printable, show

CODES = "a\x1b[2J\x1b]0;title\x07\x9b1m\rb"
SPELT = r"a\x1b[2J\x1b]0;title\x07\x9b1m\rb"


def test_no_control_code_is_left_but_tab_and_newline():
    text = printable("".join(map(chr, range(sys.maxunicode + 1))))
    assert {character for character in text if unicodedata.category(character) in ("Cc", "Cs")} == {"\t", "\n"}
    assert printable(text) == text


def test_ordinary_text_is_unchanged():
    text = "é 数学 שלום 👩\u200d💻 \\boxed{1}\n\tnext"
    assert printable(text) == text
    assert printable("one\r\ntwo") == "one\ntwo"


def test_what_the_terminal_cannot_encode_is_spelt_out():
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="latin-1")
    show("é 数", file=terminal)
    assert terminal.buffer.getvalue() == b"\xe9 \\u6570\n"


def test_logs_and_errors_spell_the_codes(capsys):
    log(CODES)
    report_error(CODES)
    assert tuple(capsys.readouterr()) == (f"{SPELT}\n", f"error: {SPELT}\n")
    assert str(UserError(CODES)) == SPELT
