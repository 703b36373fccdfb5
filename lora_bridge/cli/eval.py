"""`lora-bridge eval`: measures an adapter on a recipe's held-out data, as a run does."""

import argparse
import json
import math
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from lora_bridge.console import log
from lora_bridge.recipe import Recipe, load_recipe

if TYPE_CHECKING:
    from lora_bridge.trainer.trained_adapter import TrainedAdapter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--recipe", required=True, metavar="NAME|FILE", help="a shipped recipe or a YAML file")
    parser.add_argument("--adapter", help="a folder, Hub name or run; by default the run in the recipe's output_dir")
    parser.add_argument("--base", action="store_true", help="measure the base model too")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as data.eval_path=FILE")


def run(arguments: argparse.Namespace) -> int:
    from lora_bridge.data.check import check_data
    from lora_bridge.recipe.workload import Workload
    from lora_bridge.tasks import check_task_settings, task_of

    recipe = load_recipe(arguments.recipe, arguments.overrides)
    with redirect_stdout(sys.stderr):
        check_task_settings(recipe)
        check_data(recipe.data, task_of(recipe).row_type(recipe))
        adapter = _find_adapter(arguments.adapter, recipe)
        if adapter is not None:
            recipe = _with_trained_settings(arguments, adapter)

        from lora_bridge.engines.processes import join_processes
        from lora_bridge.planning.engine_choice import choose_engine
        from lora_bridge.trainer.evaluation import evaluate_adapter
        from lora_bridge.trainer.loop import describe_held_out

        no_training = Workload(rollout_backend=task_of(recipe).rollout_backend(recipe))
        engine_name = choose_engine(recipe, rehearse=False, workload_of=lambda recipe: no_training).engine
        with join_processes(engine_name, recipe.parallel.timeout):
            results = evaluate_adapter(recipe, engine_name, adapter, with_base=arguments.base)
    folder = None if adapter is None else str(adapter.folder)
    if arguments.json:
        line = {"adapter": folder, **_finite(results.get("adapter") or results["base"])}
        log(json.dumps(line | ({"base": _finite(results["base"])} if arguments.base else {})))
    else:
        for name, metrics in reversed(results.items()):
            log(f"Held out, {folder if name == 'adapter' else 'the base'}: {describe_held_out(metrics)}")
    return 0


def _find_adapter(name: str | None, recipe: Recipe) -> "TrainedAdapter | None":
    from lora_bridge.run_dir.adapter_choice import adapter_of_run
    from lora_bridge.trainer.trained_adapter import open_trained

    if name is not None:
        return open_trained(name)
    if folder := adapter_of_run(Path(recipe.output_dir)):
        return open_trained(str(folder))
    log(f"{recipe.output_dir} holds no adapter, so this measures the base model. To name one, add --adapter.")
    return None


def _with_trained_settings(arguments: argparse.Namespace, adapter: "TrainedAdapter") -> Recipe:
    """Loads the recipe with the adapter's settings for the keys that it leaves out, and warns of those that differ."""
    from lora_bridge.run_dir.changes import recipe_settings
    from lora_bridge.run_dir.training_record import INFERENCE_KEYS

    trained = {key: value for key, value in adapter.settings.items() if key in (*INFERENCE_KEYS, "data.chat_template")}
    recipe = load_recipe(arguments.recipe, arguments.overrides, defaults=trained)
    settings = recipe_settings(recipe)
    for key in ("model.path", "model.revision", *INFERENCE_KEYS):
        recorded = adapter.settings.get(key)
        same_folder = key == "model.path" and _real_path(str(recorded)) == _real_path(settings[key])
        if recorded not in (None, settings[key]) and not same_folder:
            log(f"warning: {key} is {settings[key]!r} here, and the adapter was trained with {recorded!r}.")
    return recipe


def _real_path(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _finite(metrics: dict[str, float]) -> dict[str, float | None]:
    """Replaces the values that JSON cannot hold with null."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
