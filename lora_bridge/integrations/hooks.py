"""Replacing a host's function, once, after checking that it is still the one we know."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from typing import Any

from lora_bridge.errors import UserError

# Gets the host's own function, then the call's arguments by name.
Hook = Callable[[Callable[..., Any], dict[str, Any]], Any]


def intercept(target: str, parameters: Sequence[str], hook: Hook) -> None:
    """Sends calls of `target`, "module:name" or "module:Class.method", to `hook`, which reads `parameters`."""
    module, _, path = target.partition(":")
    *parents, name = path.split(".")
    try:
        owner: Any = import_module(module)
        for parent in parents:
            owner = getattr(owner, parent)
        original = getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise _moved(target, str(error)) from error
    if getattr(original, "_lora_bridge_hook", None) is hook:
        return
    signature = inspect.signature(original)
    if missing := [parameter for parameter in parameters if parameter not in signature.parameters]:
        raise _moved(target, f"it has no parameter {missing[0]!r}")
    collectors = [key for key, value in signature.parameters.items() if value.kind is value.VAR_KEYWORD]

    @wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        for key in collectors:
            arguments |= arguments.pop(key)
        return hook(original, arguments)

    vars(intercepted)["_lora_bridge_hook"] = hook
    setattr(owner, name, intercepted)


def _moved(target: str, cause: str) -> UserError:
    return UserError(
        f"lora_bridge needs {target.replace(':', '.')}, which has moved or changed in this release ({cause}). "
        "Use a release that docs/megatron-bridge.md, docs/verl.md or docs/miles.md names as tested."
    )
