"""Writes an adapter into a folder that may hold an earlier one, and keeps what the user has written or edited there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lora_bridge.formats.files import CARD_FILE, CONFIG_FILE, TEMPLATE_FILE, checksum, recorded_checksums
from lora_bridge.formats.staging import keep_original, staged_folder


@contextmanager
def staged_adapter(folder: Path, *, vacant: bool = False) -> Iterator[Path]:
    """Yields a staging folder for an adapter's files, as `staged_folder` does, and protects the user's edits.

    A text file in `folder` that we did not write, or that was edited, is copied aside before it is replaced. An
    unedited one that the new adapter lacks is removed, since it describes the earlier adapter.
    """
    with staged_folder(folder, vacant=vacant) as staging:
        yield staging
        if not vacant:
            _make_way(folder, staging)


def _make_way(folder: Path, staging: Path) -> None:
    recorded = recorded_checksums(folder)
    for name in (CONFIG_FILE, TEMPLATE_FILE, CARD_FILE):
        old = folder / name
        new = staging / name
        # Without a record, a config is taken as part of the adapter that the caller asks to replace.
        if not old.is_file() or (name == CONFIG_FILE and name not in recorded):
            continue
        content = old.read_bytes()
        if checksum(content) == recorded.get(name):
            if not new.exists():
                old.unlink()
        elif new.exists() and new.read_bytes() != content:
            keep_original(old)
