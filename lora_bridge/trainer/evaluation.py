"""Measures a saved adapter, and its base, on a recipe's held-out data, with the code that a run uses for that."""

from contextlib import closing
from dataclasses import replace
from tempfile import TemporaryDirectory

import torch

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.engines.base import Engine
from lora_bridge.engines.processes import EngineName
from lora_bridge.errors import UserError
from lora_bridge.formats.reading import read_adapter
from lora_bridge.models.sites import AdapterInit
from lora_bridge.planning.out_of_memory import explain_out_of_memory
from lora_bridge.recipe.schema import Recipe
from lora_bridge.tasks import task_of
from lora_bridge.trainer.building import build_task, engine_with, init_from_saved, projections_of
from lora_bridge.trainer.trained_adapter import TrainedAdapter


def evaluate_adapter(
    recipe: Recipe, engine_name: EngineName, adapter: TrainedAdapter | None, *, with_base: bool
) -> dict[str, dict[str, float]]:
    """Returns the held-out metrics of the "adapter", and of the "base" if it is asked for or there is no adapter."""
    backend = task_of(recipe).rollout_backend(recipe)
    results = {}
    with TemporaryDirectory() as scratch, closing(build_task(_apart_from_the_run(recipe, scratch))) as task:
        if task.data.eval is None:
            raise UserError("The recipe has no held-out data. Add data.eval_path=FILE, or data.eval_rows=N.")
        task.connect()
        init = _starting_adapter(recipe, adapter)
        with explain_out_of_memory(recipe, backend, loading=True):
            engine = engine_with(init, recipe, engine_name)
        task.start(engine)
        for name in task.saved_adapters:
            _restore_reference(engine, name, recipe)
        if adapter is not None:
            results["adapter"] = task.evaluate()
        if with_base or adapter is None:
            # A task scores the default adapter, here or on a server. With B at zero, that is the base.
            engine.load_weights({name: replace(f, b=torch.zeros_like(f.b)) for name, f in engine.weights().items()})
            results["base"] = task.evaluate()
    return results


def _starting_adapter(recipe: Recipe, adapter: TrainedAdapter | None) -> AdapterInit:
    """Returns the adapter to measure, or without one the adapter that the recipe's run would start from."""
    projections = projections_of(recipe)
    source = recipe.lora.init_from if adapter is None else adapter.folder
    if source is None:
        return AdapterInit.from_spec(recipe.lora_spec(), projections)
    return init_from_saved(source, recipe, projections)


def _apart_from_the_run(recipe: Recipe, scratch: str) -> Recipe:
    """Returns the recipe with `scratch` as its output_dir. Servers still find adapters where they did.

    A task takes the adapter that output_dir names for a killed start's and unloads it, but the run may be using it.
    """
    rollout = recipe.rollout.model_copy(update={"adapter_dir": recipe.rollout.adapter_dir or recipe.output_dir})
    log = recipe.log.model_copy(update={"sample_answer": False})
    return recipe.model_copy(update={"output_dir": scratch, "rollout": rollout, "log": log})


def _restore_reference(engine: Engine, name: str, recipe: Recipe) -> None:
    """Gives a task's reference the values of `lora.init_from`. The task has copied it from the trained adapter."""
    if recipe.lora.init_from is None:
        return
    weights = read_adapter(recipe.lora.init_from, engine.projections)
    if _sizes(weights) != _sizes(engine.weights(name)):
        raise UserError(
            "This task compares with lora.init_from, whose targets or ranks are not the adapter's. "
            "To compare with the base, add lora.init_from=null."
        )
    engine.load_weights(weights, name)


def _sizes(weights: AdapterWeights) -> dict[str, object]:
    return {name: (factors.a.shape, factors.b.shape, factors.plan.scale) for name, factors in weights.items()}
