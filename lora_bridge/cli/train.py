"""`lora-bridge train`, which scripts/train_lora.py also runs."""

import argparse

from lora_bridge.distributed import launch_rank
from lora_bridge.recipe import dump_recipe, load_recipe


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
        from lora_bridge.tasks import check_task_settings

        check_task_settings(recipe)
        if launch_rank() == 0:
            print(dump_recipe(recipe), end="")
        return 0

    from lora_bridge.trainer.run import check_settings, run_recipe

    if not arguments.rehearse:
        return run_recipe(recipe)
    check_settings(recipe)

    from lora_bridge.rehearsal.rehearse import rehearse_recipe

    return rehearse_recipe(recipe)
