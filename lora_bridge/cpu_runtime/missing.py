"""Makes placeholders for kernels that have no CPU version. They can be imported, and name themselves when called."""

from types import ModuleType
from typing import Any, NoReturn


def refuse(what: str) -> NoReturn:
    """Raises the error for a feature that the CPU runtime does not implement."""
    raise NotImplementedError(
        f"The CPU runtime has no stand-in for {what}. Turn off the option that needs it (FP8 or a fusion, as a rule), "
        "or run on a GPU."
    )


def placeholder(module: str, name: str) -> Any:
    """Returns a function that raises when called, or such a class if `name` starts with a capital."""
    if name.startswith("__"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    def call(*args: Any, **kwargs: Any) -> NoReturn:
        refuse(f"{module}.{name}")

    return type(name, (), {"__init__": call}) if name[0].isupper() else call


def refuse_other_names(module: ModuleType) -> None:
    """Gives `module` a placeholder for every name that it lacks."""
    vars(module)["__getattr__"] = lambda name: vars(module).setdefault(name, placeholder(module.__name__, name))
