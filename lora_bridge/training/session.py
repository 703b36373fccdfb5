"""One run from start to end: data, model, loop, adapter."""

from contextlib import closing
from pathlib import Path

from lora_bridge.formats.peft import write_peft
from lora_bridge.recipe import dump_recipe
from lora_bridge.recipe.schema import Recipe
from lora_bridge.training.building import build_engine, build_task
from lora_bridge.training.console import is_first_rank, say
from lora_bridge.training.engine_choice import EngineName
from lora_bridge.training.loop import train
from lora_bridge.training.metrics import METRICS_FILE


def run_training(recipe: Recipe, engine_name: EngineName) -> None:
    folder = Path(recipe.output_dir)
    if is_first_rank():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / METRICS_FILE).write_text("")
        (folder / "recipe.yaml").write_text(dump_recipe(recipe), encoding="utf-8")
    with closing(build_task(recipe)) as task:
        engine = build_engine(recipe, engine_name)
        task.start(engine)
        train(recipe, task)
    weights = engine.weights()
    if is_first_rank():
        write_peft(weights, folder / "adapter", recipe.model.path)
    say(f"The adapter is in {folder / 'adapter'}")
