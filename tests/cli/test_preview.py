"""`lora-bridge preview`, on a model folder that has no weights."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from lora_bridge.cli import main
from lora_bridge.data.preview import pieces_of
from lora_bridge.data.sample import Sample
from tests.trainer.mixtures import mixture_overrides
from tests.trainer.runs import save_recipe


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preview")
    recipe_file = save_recipe(folder)
    (folder / "model" / "model.safetensors").unlink()
    return ["preview", "--recipe", str(recipe_file), *mixture_overrides(folder), "data.eval_rows=null"]


@pytest.fixture
def preview(arguments, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("LORA_BRIDGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*more):
        assert main([*arguments, *more]) == 0
        assert not (tmp_path / "runs").exists()
        return capsys.readouterr().out

    return run


def test_json_has_each_learnt_span_with_its_stop_token(preview):
    rows = [json.loads(line) for line in preview("--json", "--rows", "3").splitlines()]
    stop = rows[0]["supervised"][0].removeprefix("Yo")
    assert stop.startswith("<")
    assert [row["supervised"] for row in rows] == [[f"Yo{stop}"], [f"YoYo{stop}"], [f"0{stop}"]]
    assert "Hi 0" in rows[0]["text"]
    assert len(preview("--json").splitlines()) == 14
    prompt = json.loads(preview("--json", "--rows", "1", "task=grpo"))
    assert prompt["supervised"] == []
    assert rows[0]["text"].startswith(f"{prompt['text']}Yo{stop}")


def test_it_reads_without_colour_and_counts_the_rows(preview, monkeypatch):
    shown = preview("train.epochs=2", "data.system_prompt=[red]\x1b[2J")
    assert "\x1b" not in shown
    assert "[red]\\x1b[2J" in shown
    assert "⟦YoYo<" in shown
    supervised = sum(2 * n + 1 for n in range(1, 9)) + sum(len(str(2 * n)) + 1 for n in range(6))
    assert f"of which {supervised} are supervised" in shown
    assert sum(int(line.split()[-1]) for line in shown.splitlines() if " |" in line) == 14
    assert "7 steps of 5 rows make 2.06 epochs, at 3.4 steps per epoch." in shown
    assert "1 step of 17 rows makes 1.00 epochs, at 1 step per" in preview("train.epochs=1", "train.batch_size=17")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[1;32m⟦Yo<" in preview()


def test_a_span_keeps_the_space_that_decoding_it_alone_would_drop():
    backend = Tokenizer(models.WordLevel({"▁Say": 0, "▁yes": 1}, unk_token="▁Say"))
    backend.decoder = decoders.Metaspace()
    sample = Sample(np.array([0, 1, 0]), np.array([False, True, False]))
    pieces = pieces_of(sample, PreTrainedTokenizerFast(tokenizer_object=backend))
    assert pieces == [("Say", False), (" yes", True), (" Say", False)]
