"""What a run says of data that does not fit the model, or that differs from its checkpoint's."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection
from lora_bridge.run_dir.manifest import _checksum
from lora_bridge.tasks.model_limits import num_positions
from lora_bridge.trainer.inputs import Inputs
from tests.data.tiny_tokenizer import make_tokenizer, write_rows
from tests.trainer.runs import Run, assert_identical, save_model

ROWS = [{"question": f"Is {n} a number?", "answer": "yes", "hint": "a"} for n in range(4)]
GRPO = ("task=grpo", "grpo.group_size=2", "train.batch_size=1", "rollout.max_new_tokens=4")


def warnings_in(capsys, words):
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("warning") and words in line]


@pytest.mark.parametrize(
    ("overrides", "answer", "count"),
    [((), "yes", 0), ((), "y" * 80, 1), (GRPO, "yes", 0), ((*GRPO, "rollout.max_new_tokens=80"), "yes", 1)],
)
def test_rows_past_the_positions(overrides, answer, count, run, tmp_path, capsys):
    save_model(tmp_path / "model", max_position_embeddings=80)
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "q", "answer": answer}])
    run.train(
        "train.steps=1", f"model.path={tmp_path / 'model'}", f"data.path={rows}", "grpo.reward=exact_match", *overrides
    )
    assert len(warnings_in(capsys, "80 positions")) == count


def test_stretched_positions_count():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100, "rope_theta": 1e4}
    for positions in (100, 400):
        assert (
            num_positions(AutoConfig.for_model("qwen3", max_position_embeddings=positions, rope_parameters=rope)) == 400
        )


def test_a_token_beyond_the_embedding(run, tmp_path):
    save_model(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    tokenizer.add_tokens([f"<new{number}>" for number in range(500)])
    tokenizer.save_pretrained(tmp_path / "model")
    rows = write_rows(tmp_path / "rows.jsonl", [ROWS[0], {"question": "<new499>", "answer": "b"}])
    with pytest.raises(UserError, match=r"rows\.jsonl, line 2: the token '<new499>' has the id .* embedding has"):
        run.train(f"model.path={tmp_path / 'model'}", f"data.path={rows}")


@pytest.mark.parametrize("overrides", [(), GRPO], ids=["sft", "grpo"])
@pytest.mark.parametrize("is_trained", [True, False])
def test_an_untrained_stop_token(is_trained, overrides, run, tmp_path, capsys):
    save_model(tmp_path / "model")
    stop = AutoTokenizer.from_pretrained(tmp_path / "model").eos_token_id
    weights = load_file(tmp_path / "model" / "model.safetensors")
    head = weights["lm_head.weight"]
    head[-5:] = head[-6 if is_trained else stop] * torch.linspace(0.99, 1.01, 5)[:, None]
    save_file(weights, tmp_path / "model" / "model.safetensors")
    run.train("train.steps=1", f"model.path={tmp_path / 'model'}", "grpo.reward=exact_match", *overrides)
    assert len(warnings_in(capsys, "never to have been trained")) == (not is_trained)


def test_messages_passed_from_python_warn_of_what_is_lost():
    tokenizer = make_tokenizer()
    inputs = Inputs(DataSection(path="unused"), tokenizer, (), len(tokenizer))
    with pytest.warns(UserWarning, match="reasoning that the template leaves out"):
        inputs.sample("q", [{"role": "assistant", "content": "b", "reasoning": "Because."}])


def test_a_changed_reward_column_is_another_run(run, recipe_file, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    settings = (*GRPO, f"data.path={rows}", f"grpo.reward={recipe_file.parent / 'reward.py'}:spread")
    run.train(*settings, "train.steps=1")
    write_rows(tmp_path / "rows.jsonl", [dict(reversed(row.items())) for row in ROWS])
    run.train(*settings, "train.steps=2")
    write_rows(tmp_path / "rows.jsonl", [row | {"hint": "b"} for row in ROWS])
    with pytest.raises(UserError, match=r"(?s)columns that a reward can read.*data\.allow_change=true") as refusal:
        run.train(*settings, "train.steps=3")
    assert "release" not in str(refusal.value)
    assert run.train(*settings, "train.steps=3", "data.allow_change=true").column("step") == [1, 2, 3]
    assert "allow_change: false" in (run.folder / "recipe.yaml").read_text()
    run.train(*settings, "train.steps=4")
    assert not (run.folder / "recipe.original.yaml").exists()


def test_one_override_continues_whole_what_an_older_release_read_differently(recipe_file, tmp_path, uninterrupted):
    run = Run(recipe_file, tmp_path / "run").train("train.steps=2")
    path = run.checkpoint(2) / "checkpoint.json"
    document = json.loads(path.read_text())
    identity = document["checkpoint"]["run"]
    del identity["data_version"], identity["fields_fingerprint"], identity["settings"]["data.allow_change"]
    identity["data_fingerprint"] = "of other tokens"
    path.write_text(json.dumps(document | {"sha256": _checksum(document["checkpoint"])}))

    with pytest.raises(UserError, match=r"(?s)possible cause: another release.*data\.allow_change=true"):
        run.train()
    run.train("train.steps=4", "data.allow_change=true")
    assert_identical(run.train(), uninterrupted)
