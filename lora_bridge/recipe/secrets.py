"""Keeps credentials out of recipes, which are printed, logged and saved beside the adapter."""

import re
from typing import Any

_SECRET_NAME = re.compile(
    r"(^|[._-])(api[_-]?key|password|secret|authorization|(hf|hub|auth|access|api)[_-]token)$|(^|\.)token$", re.I
)
_SECRET_TEXT = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}"
    r"|\bsk-[A-Za-z0-9_-]{32,}"
    r"|(?<=://)[^/\s@:]{0,200}:[^/\s@]{1,500}(?=@)"
    r"|(?<=[?&])(?i:(?:x-amz-|x-goog-|access_|api_?)?(?:token|key|signature|sig))=[^&\s]+"
)


def holds_secret(name: str, value: Any) -> bool:
    """Tells whether a key's name, or anything in its value, looks like a password, token or API key."""
    if isinstance(value, dict):
        return any(holds_secret(key, item) for key, item in value.items())
    if isinstance(value, list):
        return any(holds_secret(name, item) for item in value)
    return bool(_SECRET_NAME.search(name) or _SECRET_TEXT.search(f"{name} {value}"))


def redact(text: str) -> str:
    """Replaces everything in `text` that looks like a credential with `***`."""
    return _SECRET_TEXT.sub("***", text)
