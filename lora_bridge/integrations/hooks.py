"""Replaces a function of a host trainer, once, after checking that it still has the parameters that we rely on."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce, wraps
from importlib import import_module
from typing import Any

from lora_bridge.errors import UserError

# Gets the host's own function, then the call's arguments by name.
Hook = Callable[[Callable[..., Any], dict[str, Any]], Any]


def intercept(target: str, parameters: Sequence[str], hook: Hook) -> None:
    """Sends every call of `target`, "module:name" or "module:Class.method", to `hook`.

    `parameters` are the arguments that the hook reads. If the function has moved or lacks one, this raises at once.
    """
    try:
        owner, name = _owner_of(target)
        original = getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise _changed_error(target, str(error)) from error
    if getattr(original, "_lora_bridge_hook", None) is hook:
        return
    signature = inspect.signature(original)
    if missing := [parameter for parameter in parameters if parameter not in signature.parameters]:
        raise _changed_error(target, f"it has no parameter {missing[0]!r}")
    var_keywords = [key for key, value in signature.parameters.items() if value.kind is value.VAR_KEYWORD]

    @wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        for key in var_keywords:
            arguments |= arguments.pop(key)
        return hook(original, arguments)

    vars(intercepted)["_lora_bridge_hook"] = hook
    setattr(owner, name, intercepted)


def first_defined(targets: Sequence[str]) -> str:
    """Returns the first of `targets` that the installed host has, for a function that moves between its releases.

    If it has none, this returns the last, for `intercept` to report.
    """
    for target in targets:
        with suppress(ImportError, AttributeError):
            if hasattr(*_owner_of(target)):
                return target
    return targets[-1]


def _owner_of(target: str) -> tuple[Any, str]:
    """Returns the module or class that holds `target`, and the target's name in it."""
    module, _, path = target.partition(":")
    *parents, name = path.split(".")
    return reduce(getattr, parents, import_module(module)), name


def _changed_error(target: str, cause: str) -> UserError:
    return UserError(
        f"lora_bridge needs {target.replace(':', '.')}, which has moved or changed in this release ({cause}). "
        "Use a release that docs/megatron-bridge.md, docs/verl.md or docs/miles.md names as tested."
    )
