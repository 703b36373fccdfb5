"""Locates the one folder that holds everything lora_bridge caches on disk."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Returns `$LORA_BRIDGE_CACHE`, else `lora_bridge` in `$XDG_CACHE_HOME` or `~/.cache`. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lora_bridge")
    return Path(os.environ.get("LORA_BRIDGE_CACHE") or default).expanduser()
