"""The arguments that `chat` and `generate` share, and the recipe and the `Answerer` that they describe."""

import argparse
import math
from typing import TYPE_CHECKING

from lora_bridge.errors import UserError

if TYPE_CHECKING:
    from lora_bridge.recipe import Recipe
    from lora_bridge.trainer.answering import Answerer
    from lora_bridge.trainer.trained_adapter import TrainedAdapter

_MAX_NEW_TOKENS = 10_000_000


def add_answer_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", metavar="ADAPTER", help="an adapter's folder or Hub name, or a run's output_dir")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as model.dtype=float32")
    parser.add_argument("--base", action="store_true", help="give the base model's answer too")
    parser.add_argument("--max-new-tokens", type=int, default=1024, metavar="N", help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest token")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--base-model", metavar="MODEL", help="a folder or Hub name, in place of the recorded one")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the base model's own code")


def open_with_recipe(arguments: argparse.Namespace) -> "tuple[TrainedAdapter, Recipe]":
    """Checks the arguments, and returns the adapter with the recipe under which it answers."""
    if not 0 < arguments.max_new_tokens <= _MAX_NEW_TOKENS:
        raise UserError(f"--max-new-tokens must be from 1 to {_MAX_NEW_TOKENS:,}, not {arguments.max_new_tokens}.")
    if not 0 <= arguments.temperature < math.inf:
        raise UserError(f"--temperature must be a number from 0 up, not {arguments.temperature}.")
    if arguments.seed < 0:
        raise UserError(f"--seed must be from 0 up, not {arguments.seed}.")
    overrides = list(arguments.overrides)
    if arguments.base_model:
        overrides.append(f"model.path={arguments.base_model}")
    if arguments.trust_remote_code:
        overrides.append("model.trust_remote_code=true")

    from lora_bridge.trainer.trained_adapter import answering_recipe, open_trained

    adapter = open_trained(arguments.adapter)
    return adapter, answering_recipe(adapter, overrides)


def make_answerer(arguments: argparse.Namespace, adapter: "TrainedAdapter", recipe: "Recipe") -> "Answerer":
    from lora_bridge.trainer.answering import Answerer, Sampling

    try:
        return Answerer(adapter, recipe, Sampling(arguments.max_new_tokens, arguments.temperature, arguments.seed))
    except UserError as error:
        if "model.path=" not in str(error):
            raise
        message = str(error).replace("model.path=", "the base model ").rstrip(".")
        raise UserError(f"{message}. Name the base model's folder or Hub name with --base-model.") from None
