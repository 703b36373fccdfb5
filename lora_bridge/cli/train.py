"""`lora-bridge train`, which scripts/train_lora.py also runs."""

import argparse
import os

from lora_bridge.recipe import dump_recipe, load_recipe
from lora_bridge.tasks.grpo.checks import check_grpo_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # torchrun reads these too, and refuses any that is the start of two of its own, such as --log or --master.
    parser.add_argument("--recipe", required=True, metavar="NAME|FILE", help="a shipped recipe or a YAML file")
    parser.add_argument("--rehearse", action="store_true", help="try the recipe and its layout on the CPU")
    parser.add_argument("--show", action="store_true", help="print the resolved recipe and stop")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as train.lr=1e-4")
    # torch.distributed.launch adds this, and sets LOCAL_RANK as well.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    recipe = load_recipe(arguments.recipe, arguments.overrides)
    if arguments.show:
        check_grpo_settings(recipe)
        if os.environ.get("RANK", "0") == "0":
            print(dump_recipe(recipe), end="")
        return 0

    from lora_bridge.trainer.run import run_recipe

    return run_recipe(recipe, rehearse=arguments.rehearse)
