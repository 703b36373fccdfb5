"""`data.chat_template` travels with the adapter, as far as the tokenizer of a merged model."""

import json
import shlex
import shutil

import pytest
from transformers import AutoTokenizer

from lora_bridge import LoraTrainer
from lora_bridge.cli import main
from lora_bridge.rehearsal.miniature import byte_tokenizer
from tests.trainer.runs import Run

TEMPLATE = byte_tokenizer().chat_template + "{# é, and not the base's #}"


@pytest.fixture(scope="module")
def trained(recipe_file, tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("template")
    (folder / "mine.jinja").write_text(TEMPLATE, encoding="utf-8")
    run = Run(recipe_file, folder / "run", f"data.chat_template={folder / 'mine.jinja'}")
    run.train("train.steps=1").train("train.steps=2")
    (folder / "mine.jinja").unlink()
    return run


def template_in(folder):
    return (folder / "chat_template.jinja").read_text(encoding="utf-8")


def test_checkpoints_and_the_adapter_hold_it(trained):
    for folder in (trained.checkpoint(1), trained.checkpoint(2), trained.folder / "adapter"):
        assert template_in(folder) == TEMPLATE


def test_a_run_with_the_models_template_saves_none(uninterrupted):
    assert not list(uninterrupted.folder.rglob("*.jinja"))


@pytest.mark.parametrize("format", ["peft", "vllm", "sglang"])
def test_an_export_holds_it_and_its_usage_names_it(format, trained, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["export", str(trained.folder / "adapter"), "--format", format, "--out", str(out)]) == 0
    assert template_in(out) == TEMPLATE
    assert str(out / "chat_template.jinja") in capsys.readouterr().out
    assert "FOLDER/chat_template.jinja" in (out / "README.md").read_text()


@pytest.mark.parametrize("in_config", [False, True])
def test_it_replaces_every_template_of_the_base_in_a_merge(in_config, trained, tmp_path):
    base = tmp_path / "base"
    shutil.copytree(trained.recipe_file.parent / "model", base)
    if in_config:
        (base / "chat_template.jinja").unlink()
        config = json.loads((base / "tokenizer_config.json").read_text()) | {"chat_template": "the base's"}
        (base / "tokenizer_config.json").write_text(json.dumps(config))
    else:
        (base / "additional_chat_templates").mkdir()
        (base / "additional_chat_templates" / "tool_use.jinja").write_text("the base's")
    out = tmp_path / "out"
    assert main(["merge", str(trained.checkpoint(2)), "--base-model", str(base), "--out", str(out)]) == 0
    assert AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
    assert json.loads((out / "tokenizer_config.json").read_text()).get("chat_template", TEMPLATE) == TEMPLATE


def test_a_warm_start_that_drops_it_is_told_how_to_keep_it(trained, tmp_path, capsys):
    overrides = {"lora.init_from": trained.folder / "adapter"}
    LoraTrainer(trained.recipe_file, overrides).close()
    (override,) = shlex.split(capsys.readouterr().out.partition("To keep it: ")[2].splitlines()[0])
    with LoraTrainer(trained.recipe_file, overrides | dict([override.split("=", 1)])) as trainer:
        trainer.save_adapter(tmp_path / "saved")
    assert "To keep it" not in capsys.readouterr().out
    assert template_in(tmp_path / "saved") == TEMPLATE
