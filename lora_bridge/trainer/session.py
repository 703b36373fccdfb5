"""One run from start to end: folder, data, model, loop, adapter."""

from contextlib import ExitStack, closing
from pathlib import Path

from lora_bridge.console import log
from lora_bridge.formats.files import CONFIG_FILE, WEIGHTS_FILE
from lora_bridge.planning.engine_choice import EngineName
from lora_bridge.planning.memory import explain_out_of_memory
from lora_bridge.recipe.schema import Recipe
from lora_bridge.run_dir.changes import recipe_settings
from lora_bridge.run_dir.fingerprint import base_fingerprint
from lora_bridge.run_dir.folder import (
    ADAPTER_FOLDER,
    claim_folder,
    explain_full_disk,
    publish_adapter,
    rewind_logs,
    write_recipe,
    writing_to,
)
from lora_bridge.run_dir.history import checkpoint_folder, keep_newest, set_aside
from lora_bridge.run_dir.manifest import RunIdentity
from lora_bridge.run_dir.resume import EarlierRun, find_earlier_run
from lora_bridge.run_dir.state import Checkpointer
from lora_bridge.tasks.protocol import Task
from lora_bridge.trainer.building import build_engine, build_task
from lora_bridge.trainer.loop import TrainingLoop
from lora_bridge.trainer.ranks import Ranks


def run_training(recipe: Recipe, engine_name: EngineName) -> int:
    """Starts or resumes the run in `output_dir`. Returns the exit status: 0, or 128 plus the signal that stopped it."""
    folder, steps = Path(recipe.output_dir), recipe.train.steps
    with closing(Ranks()) as ranks, ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(claim_folder(folder)))
        earlier = ranks.on_first(lambda: find_earlier_run(folder))
        if earlier is not None:
            for path, fault in earlier.damaged.items():
                log(f"Warning: the checkpoint {path} is damaged, and is not used: {fault}.")
            recipe = _keeping_first_init(recipe, earlier, ranks)
        task = stack.enter_context(closing(build_task(recipe)))
        run = ranks.on_first(lambda: _identify(recipe, task, earlier))
        if earlier is not None and earlier.finished_step == steps:
            log(f"This run finished at step {steps}, and is left as it is. Raise train.steps to continue it.")
        else:
            # A run that was killed between its last checkpoint and its adapter has nothing left to train.
            needs_steps = earlier is None or earlier.step < steps
            if needs_steps and (signal_number := _train(recipe, engine_name, task, run, earlier, ranks)):
                return 128 + signal_number
            ranks.on_first(lambda: _finish(recipe, None if needs_steps else earlier))
    log(f"The adapter is in {folder / ADAPTER_FOLDER}")
    return 0


def _train(
    recipe: Recipe, engine_name: EngineName, task: Task, run: RunIdentity, earlier: EarlierRun | None, ranks: Ranks
) -> int:
    task.connect()
    with explain_out_of_memory(recipe, loading=True):
        engine = build_engine(_starting_from(earlier, recipe), engine_name)
    if run.base_fingerprint is None:  # The weights have only now been downloaded.
        run = ranks.on_first(lambda: _identify(recipe, task, earlier))
    with explain_out_of_memory(recipe, loading=False), explain_full_disk():
        task.start(engine)
        checkpoints = Checkpointer(recipe, run, engine, task, ranks)
        if earlier is not None:
            checkpoints.restore(earlier.checkpoint)
            heading = f"Resuming after step {earlier.step}, from {earlier.checkpoint.folder}"
            log("\n  ".join([heading, *earlier.changes(run).values()]))
        ranks.on_first(lambda: _prepare_folder(recipe, earlier))
        return TrainingLoop(recipe, task, checkpoints, ranks).run()


def _identify(recipe: Recipe, task: Task, earlier: EarlierRun | None) -> RunIdentity:
    settings, base = recipe_settings(recipe), base_fingerprint(recipe.model)
    run = RunIdentity(settings=settings, data_fingerprint=task.fingerprint, base_fingerprint=base)
    if earlier is not None:
        earlier.require_continuation(run)
    return run


def _keeping_first_init(recipe: Recipe, earlier: EarlierRun, ranks: Ranks) -> Recipe:
    """Keeps the path of the initial adapter on record, also when that folder is gone."""
    if "lora.init_from" in ranks.on_first(lambda: earlier.changes(RunIdentity(settings=recipe_settings(recipe)))):
        return recipe
    return _with_init_from(recipe, earlier.checkpoint.manifest.run.settings["lora.init_from"])


def _starting_from(earlier: EarlierRun | None, recipe: Recipe) -> Recipe:
    """lora.init_from sets targets and ranks, and may have changed or gone. A checkpoint is an adapter with the same."""
    if earlier is None or recipe.lora.init_from is None or not earlier.checkpoint.folder.is_dir():
        return recipe
    return _with_init_from(recipe, str(earlier.checkpoint.folder))


def _with_init_from(recipe: Recipe, path: str | None) -> Recipe:
    return recipe.model_copy(update={"lora": recipe.lora.model_copy(update={"init_from": path})})


def _prepare_folder(recipe: Recipe, earlier: EarlierRun | None) -> None:
    """The first change to what an earlier run left, made only once nothing more can refuse the recipe."""
    folder = Path(recipe.output_dir)
    with writing_to(folder):
        for path in earlier.damaged if earlier is not None else ():
            set_aside(path)
        rewind_logs(folder, earlier.step if earlier is not None else 0)
        write_recipe(folder, recipe)


def _finish(recipe: Recipe, unprepared: EarlierRun | None) -> None:
    folder, step = Path(recipe.output_dir), recipe.train.steps
    if unprepared is not None:
        _prepare_folder(recipe, unprepared)
    with writing_to(folder):
        keep_newest(folder, recipe.train.keep_checkpoints)
        publish_adapter(folder, [checkpoint_folder(folder, step) / name for name in (CONFIG_FILE, WEIGHTS_FILE)], step)
