"""What the user wrote in output_dir is never lost."""

import json
import shutil

import pytest

from lora_bridge import UserError
from lora_bridge.recipe import dump_recipe
from lora_bridge.run_dir.history import newest_checkpoint
from lora_bridge.run_dir.saved_recipe import write_recipe
from tests.support.ranks import ROOT
from tests.trainer.runs import Run


def copies(folder):
    return {path.name: path.read_text() for path in folder.rglob("*.original*")}


@pytest.mark.parametrize("kind", ["extends", "shown", "shown with notes"])
def test_a_recipe_of_the_users_own_is_kept(kind, run, capsys):
    shown = dump_recipe(run.recipe())
    text = {"extends": f"extends: {run.recipe_file}\n", "shown": shown, "shown with notes": shown + "# Mine\n"}[kind]
    run.folder.mkdir()
    (run.folder / "recipe.yaml").write_text(text)
    Run(run.folder / "recipe.yaml", run.folder).train("train.steps=1").train("train.steps=2")
    assert copies(run.folder) == {"recipe.original.yaml": text}
    assert capsys.readouterr().out.count("kept as recipe.original.yaml") == 1


def test_edits_between_starts_are_each_kept(run):
    recipe = run.folder / "recipe.yaml"
    config = run.folder / "adapter" / "adapter_config.json"
    run.train("train.steps=1")
    recipe.write_text(commented := recipe.read_text() + "# Mine\n")
    run.train("train.steps=2")
    recipe.write_text(changed := recipe.read_text().replace("save_every: 2", "save_every: 7"))
    config.write_text(renamed := json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "org/model"}))
    run.train("train.steps=3")
    assert copies(run.folder) == {
        "recipe.original.yaml": commented,
        "recipe.original-2.yaml": changed,
        "adapter_config.original.json": renamed,
    }


@pytest.mark.parametrize("task", ["sft", "grpo"])
def test_the_recipe_that_the_first_release_saved_is_known_as_a_runs(task, run):
    shutil.copytree(ROOT / "tests" / "released" / "fixtures" / f"{task}-run", run.folder)
    checkpoint, _ = newest_checkpoint(run.folder)
    write_recipe(run.folder, run.recipe(), checkpoint.manifest.run.settings)
    assert copies(run.folder) == {}


@pytest.mark.parametrize("name", ["samples.jsonl", "metrics.jsonl"])
@pytest.mark.parametrize("text", ['{"question": "q", "answer": "a"}\n', '{"step": 1, "loss": 2.5}\n'])
def test_a_file_of_the_users_own_with_a_logs_name_is_kept(run, name, text):
    run.folder.mkdir()
    (run.folder / "recipe.yaml").write_text(dump_recipe(run.recipe()))
    (run.folder / name).write_text(text)
    with pytest.raises(UserError, match=f"{name} would be overwritten"):
        run.train()
    assert (run.folder / name).read_text() == text
