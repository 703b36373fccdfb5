"""From a recipe to a finished run. The checks that need no heavy import come first."""

from pathlib import Path

from lora_bridge.data.check import check_data
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import Recipe
from lora_bridge.training.metrics import check_trackers


def run_recipe(recipe: Recipe, *, rehearse: bool = False) -> int:
    """Returns the exit status."""
    check_trackers(recipe.log)
    if rehearse:
        from lora_bridge.training.rehearse import rehearse_recipe

        return rehearse_recipe(recipe)
    check_data(recipe.data, recipe.task)
    if (Path(recipe.output_dir) / "adapter").exists():
        raise UserError(f"{recipe.output_dir} holds a finished run. Choose another output_dir.")

    from lora_bridge.training.engine_choice import choose_engine, join_processes
    from lora_bridge.training.session import run_training

    engine_name = choose_engine(recipe, rehearse=False)
    with join_processes(engine_name):
        run_training(recipe, engine_name)
    return 0
