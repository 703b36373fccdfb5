"""One training run in order: it claims the folder, reads the data, loads the model, trains and publishes."""

import hashlib
from contextlib import ExitStack, closing
from pathlib import Path

from lora_bridge.console import log
from lora_bridge.coordinator import Coordinator
from lora_bridge.data.store import FORMAT_VERSION as DATA_VERSION
from lora_bridge.distributed import World
from lora_bridge.engines.processes import EngineName
from lora_bridge.errors import UserError
from lora_bridge.planning.out_of_memory import explain_out_of_memory
from lora_bridge.recipe.schema import Recipe
from lora_bridge.run_dir.best import restore_best
from lora_bridge.run_dir.changes import changed_settings, recipe_settings
from lora_bridge.run_dir.fingerprint import base_fingerprint
from lora_bridge.run_dir.folder import (
    claim_folder,
    explain_full_disk,
    publish_adapter,
    rewind_logs,
    writing_to,
)
from lora_bridge.run_dir.history import amend_manifest, keep_newest, newest_checkpoint, set_aside
from lora_bridge.run_dir.manifest import RunIdentity
from lora_bridge.run_dir.resume import EarlierRun, find_earlier_run
from lora_bridge.run_dir.saved_recipe import write_recipe
from lora_bridge.run_dir.state import Checkpointer
from lora_bridge.tasks import task_of
from lora_bridge.tasks.protocol import Task
from lora_bridge.trainer.building import build_engine, build_task, load_chat_template
from lora_bridge.trainer.loop import TrainingLoop
from lora_bridge.trainer.outcome import draw_run, report_outcome
from lora_bridge.trainer.schedule import Schedule


def run_training(recipe: Recipe, engine_name: EngineName) -> int:
    """Starts or resumes the run in `output_dir`. Returns the exit status: 0, or 128 plus the signal that stopped it."""
    folder = Path(recipe.output_dir)
    with closing(Coordinator(World.current())) as ranks, ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(claim_folder(folder)))
        earlier = ranks.on_first(lambda: find_earlier_run(folder))
        if earlier is not None:
            for path, fault in earlier.damaged.items():
                log(f"Warning: the checkpoint {path} is damaged, and is not used: {fault}.")
            recipe = _with_recorded_init_from(recipe, earlier, ranks)
        task = ranks.on_each(lambda: stack.enter_context(closing(build_task(recipe))))
        ranks.require_same("training data", lambda: (task.data.train.fingerprint, task.fields_fingerprint))
        run = ranks.on_first(lambda: _identify(recipe, task, earlier))
        log(_schedule(recipe, task).summary())
        if earlier is not None and earlier.finished_step == earlier.last_step(run):
            advice = earlier.how_to_continue(run)
            log(f"This run finished at step {earlier.finished_step}, and is left as it is. {advice}.")
        else:
            if earlier is not None and _has_only_to_publish(earlier, run):
                ranks.on_first(lambda: _prepare_folder(recipe, run, earlier))
            elif signal_number := _train(recipe, engine_name, task, run, earlier, ranks):
                return 128 + signal_number
            ranks.on_first(lambda: _finish(recipe, run))
        ranks.on_first(lambda: report_outcome(recipe))
    return 0


def _schedule(recipe: Recipe, task: Task) -> Schedule:
    return Schedule(recipe.train, task.data.train.rows_per_epoch)


def _has_only_to_publish(earlier: EarlierRun, run: RunIdentity) -> bool:
    """Returns whether the run was killed between its last checkpoint and its adapter, and so needs no model."""
    best = earlier.best(run)
    is_evaluated = run.best_fingerprint is None or (best is not None and best.last_evaluated == earlier.step)
    return earlier.step == earlier.last_step(run) and is_evaluated


def _train(
    recipe: Recipe,
    engine_name: EngineName,
    task: Task,
    run: RunIdentity,
    earlier: EarlierRun | None,
    ranks: Coordinator,
) -> int:
    """Loads the model and the newest checkpoint, and trains. Returns the signal that stopped it early, or 0."""
    rollout_backend = task_of(recipe).rollout_backend(recipe)
    chat_template = load_chat_template(recipe)
    task.connect()
    with explain_out_of_memory(recipe, rollout_backend, loading=True):
        resumed = None if earlier is None else earlier.checkpoint.folder
        engine = build_engine(_with_checkpoint_as_init(earlier, recipe), engine_name, resumed)
    ranks.require_same("model weights", lambda: base_fingerprint(recipe.model))
    if run.base_fingerprint is None:  # The weights have only now been downloaded.
        run = ranks.on_first(lambda: _identify(recipe, task, earlier))
    with explain_out_of_memory(recipe, rollout_backend, loading=False), explain_full_disk():
        task.start(engine)
        checkpoints = Checkpointer(recipe, run, engine, task.saved_adapters, ranks, chat_template)
        if earlier is not None:
            checkpoints.restore(earlier.checkpoint)
            heading = f"Resuming after step {earlier.step}, from {earlier.checkpoint.folder}"
            log("\n  ".join([heading, *earlier.changes(run).values()]))
        ranks.on_first(lambda: _prepare_folder(recipe, run, earlier))
        best = earlier.best(run) if earlier is not None else None
        return TrainingLoop(recipe, task, engine, checkpoints, ranks, _schedule(recipe, task), best).run()


def _identify(recipe: Recipe, task: Task, earlier: EarlierRun | None) -> RunIdentity:
    """Returns what identifies this run, and refuses it if it cannot continue the earlier one."""
    settings = recipe_settings(recipe)
    base = base_fingerprint(recipe.model)
    run = RunIdentity(
        settings=settings,
        data_fingerprint=task.data.train.fingerprint,
        base_fingerprint=base,
        fields_fingerprint=task.fields_fingerprint,
        data_version=DATA_VERSION,
        num_steps=_schedule(recipe, task).steps,
        best_fingerprint=_best_fingerprint(recipe, task),
    )
    if earlier is not None:
        earlier.require_continuation(run)
    return run


def _best_fingerprint(recipe: Recipe, task: Task) -> str | None:
    """Hashes what must stay the same for the best result of one start to count in the next, if the run follows it."""
    if task.data.eval is None or not recipe.train.watches_held_out:
        return None
    settings = recipe_settings(recipe)
    measure = [settings[key] for key in task_of(recipe).best_metric_keys]
    return hashlib.sha256(repr([task.data.eval.fingerprint, measure, recipe.train.keeps_best]).encode()).hexdigest()


def _with_recorded_init_from(recipe: Recipe, earlier: EarlierRun, ranks: Coordinator) -> Recipe:
    """Gives `lora.init_from` the path that the first start recorded, which is absolute even if the folder is gone."""
    if "lora.init_from" in ranks.on_first(lambda: earlier.changes(RunIdentity(settings=recipe_settings(recipe)))):
        return recipe
    return _with_init_from(recipe, earlier.checkpoint.manifest.run.settings["lora.init_from"])


def _with_checkpoint_as_init(earlier: EarlierRun | None, recipe: Recipe) -> Recipe:
    """On resume, points `lora.init_from` at the checkpoint.

    It has the same targets and ranks, and the original folder may have changed or gone.
    """
    if earlier is None or recipe.lora.init_from is None or not earlier.checkpoint.folder.is_dir():
        return recipe
    return _with_init_from(recipe, str(earlier.checkpoint.folder))


def _with_init_from(recipe: Recipe, path: str | None) -> Recipe:
    return recipe.model_copy(update={"lora": recipe.lora.model_copy(update={"init_from": path})})


def _prepare_folder(recipe: Recipe, run: RunIdentity, earlier: EarlierRun | None) -> None:
    """Sets damaged checkpoints aside, rewinds the logs and best/, and writes the recipe.

    This is the first change to what an earlier run left, so it comes only once nothing more can refuse the recipe.
    """
    folder = Path(recipe.output_dir)
    with writing_to(folder):
        for path in earlier.damaged if earlier is not None else ():
            set_aside(path, "damaged")  # The disk's fault may be temporary.
        rewind_logs(folder, earlier.step if earlier is not None else 0)
        write_recipe(folder, recipe, earlier.checkpoint.manifest.run.settings if earlier is not None else None)
    if recipe.train.keeps_best:
        restore_best(folder, earlier.best(run) if earlier is not None else None)


def _finish(recipe: Recipe, run: RunIdentity) -> None:
    """Publishes the last checkpoint's adapter, and draws the curves."""
    folder = Path(recipe.output_dir)
    with writing_to(folder):
        keep_newest(folder, recipe.train.keep_checkpoints)
        last, _ = newest_checkpoint(folder, verify=False)
        if last is None:
            raise UserError(f"The last checkpoint has gone from {folder}.")
        if changed_settings(last.manifest.run, run):
            # This start trained no step, as when train.patience was lowered. Its command must find the run finished.
            ended_as = last.manifest.run.model_copy(update={"settings": run.settings, "num_steps": run.num_steps})
            amend_manifest(last.folder, run=ended_as)
        publish_adapter(folder, last.folder, last.manifest.step)
    draw_run(recipe, last.manifest.best)
