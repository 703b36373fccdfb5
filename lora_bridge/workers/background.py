"""An event loop on a thread of its own, so that calls to workers go on while the trainer's thread samples."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_LOCK = threading.Lock()


def in_background(coroutine: Coroutine[Any, Any, _Result]) -> Future[_Result]:
    """Starts `coroutine` on the background loop, from any thread."""
    with _LOCK:
        loop = _loop_of(os.getpid())
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


@cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """Starts the loop of this process. A fork inherits no threads, so it needs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="lora_bridge workers", daemon=True).start()
    return loop
