"""From a recipe to a finished run. The checks that need no heavy import come first."""

import os

from lora_bridge.data.check import check_data
from lora_bridge.recipe.schema import Recipe
from lora_bridge.run_dir.metrics import check_trackers
from lora_bridge.run_dir.resume import check_output_dir
from lora_bridge.tasks.grpo.checks import check_grpo_settings


def run_recipe(recipe: Recipe, *, rehearse: bool = False) -> int:
    """Returns the exit status."""
    check_grpo_settings(recipe)
    check_trackers(recipe.log)
    if rehearse:
        from lora_bridge.rehearsal.rehearse import rehearse_recipe

        return rehearse_recipe(recipe)
    check_data(recipe.data, recipe.task)
    if os.environ.get("RANK", "0") == "0":
        check_output_dir(recipe)

    from lora_bridge.planning.engine_choice import choose_engine, join_processes
    from lora_bridge.trainer.session import run_training

    engine_name = choose_engine(recipe, rehearse=False)
    with join_processes(engine_name):
        return run_training(recipe, engine_name)
