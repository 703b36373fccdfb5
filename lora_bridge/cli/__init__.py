"""Implements the `lora-bridge` command.

Each subcommand is a module here with `add_arguments(parser)` and `run(arguments) -> int`. Only the chosen one is
imported, and it imports torch inside `run`, after the checks that need none.
"""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module

from lora_bridge.cli.reporting import report_error
from lora_bridge.errors import UserError, did_you_mean

_COMMANDS = {
    "preview": "show a recipe's rows as the model will see them",
    "plan": "say whether a recipe fits some GPUs, and what to change if not",
    "train": "train an adapter from a recipe",
    "recipes": "list the recipes that come with the package",
    "eval": "measure an adapter, and its base, on a recipe's held-out data",
    "chat": "talk to an adapter",
    "generate": "answer a file of prompts with an adapter",
    "export": "write an adapter for PEFT, vLLM, SGLang, llama.cpp or Ollama",
    "merge": "add an adapter to its base model's checkpoint",
    "verify": "say whether an adapter will act in PEFT, vLLM or SGLang",
    "install": "install the Megatron engine's packages",
    "doctor": "report the platform and check each expert backend on it",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status: 2 for a user's mistake."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":
        sys.stdout.reconfigure(encoding="utf-8")  # Recipes and answers are not ASCII, whatever the locale says.
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UserError as error:
        report_error(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    except SystemExit as stop:  # argparse leaves this way, after help or a usage error.
        if isinstance(stop.code, int):
            return stop.code
        raise


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        print(_overview(), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    name, *rest = argv
    if name not in _COMMANDS:
        raise UserError(f"Unknown command {name!r}.{did_you_mean(name, _COMMANDS)}\n{_overview()}")
    command = import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(prog=f"lora-bridge {name}", description=_COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    arguments, unknown = parser.parse_known_intermixed_args(rest)
    if unknown:
        word = unknown[0].partition("=")[0]  # The value might be a secret.
        flags = [part.strip("[]") for part in parser.format_usage().split() if part.lstrip("[").startswith("--")]
        hint = (_key_advice(word) if "overrides" in arguments else "") or did_you_mean(word, flags)
        raise UserError(f"Unknown argument {word!r}.{hint}\n{parser.format_usage().rstrip()}")
    return command.run(arguments)


def _key_advice(flag: str) -> str:
    from lora_bridge.recipe.keys import describe_flag  # This imports pydantic, which --help does without.

    return describe_flag(flag)


def _overview() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in _COMMANDS.items())
    return f"usage: lora-bridge COMMAND [--help] ...\n\n{commands}"
