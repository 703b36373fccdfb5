"""Lists of sources, epochs in place of steps, and the keys of other trainers."""

import pytest

from lora_bridge.errors import UserError
from lora_bridge.recipe import dump_recipe, load_recipe, shipped_recipes
from lora_bridge.recipe.keys import KEYS, SECTIONS
from lora_bridge.recipe.other_trainers import _ANSWERS
from lora_bridge.trainer.overrides import load_with_overrides
from lora_bridge.trainer.schedule import Schedule

DEMO = "granite-moe-cpu"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.jsonl", "b.csv", "x,y.txt", "[z]"):
        (tmp_path / name).touch()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.jsonl,b.csv", {"a.jsonl": 1, "b.csv": 1}),
        ("[*.jsonl, b.csv]", {"*.jsonl": 1, "b.csv": 1}),
        ("[*.jsonl, {path: *.csv, weight: 2e-1}]", {"*.jsonl": 1, "*.csv": 0.2}),
        ('["x,y.txt", {"path": "b.csv", "weight": 2}]', {"x,y.txt": 1, "b.csv": 2}),
        ("{path: b.csv, weight: 3}", {"b.csv": 3}),
        ("x,y.txt", {"x,y.txt": 1}),
        ("[z]", {"[z]": 1}),
        ("[a,b].*", {"[a,b].*": 1}),
    ],
)
def test_sources_on_the_command_line(text, expected, tmp_path):
    recipe = load_recipe(DEMO, [f"data.path={text}"])
    assert {s.path: s.weight for s in recipe.data.sources} == {f"{tmp_path}/{p}": w for p, w in expected.items()}
    (tmp_path / "saved.yaml").write_text(dump_recipe(recipe))
    assert load_recipe("saved.yaml") == recipe


def test_a_files_sources_lie_beside_it_and_python_gives_the_same(tmp_path, monkeypatch):
    (tmp_path / "mine.yaml").write_text(
        f"extends: {DEMO}\ndata:\n  path:\n  - org/set\n"
        "  - path: b.csv\n    eval_path: a.jsonl\n    columns: {text: 007}\n"
    )
    monkeypatch.chdir("/")
    sources = ["org/set", {"path": tmp_path / "b.csv", "eval_path": tmp_path / "a.jsonl", "columns": {"text": "007"}}]
    data = load_recipe(tmp_path / "mine.yaml").data
    assert data == load_with_overrides(DEMO, {"data.path": sources}).data
    assert data.for_source(data.sources[1]).columns.text == "007"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.path=[]", "lists 0 sources"),
        ("data.path=[a.jsonl, {path: b.csv, weight: 0}]", "source 2: weight cannot be '0'"),
        ("data.path=[{path: b.csv, wieght: 2}]", "mean 'weight'"),
        ("data.path=[{weight: 2}]", "no path"),
        ("data.path=[{path:b.csv}]", "space after its colon"),
        ("data.path=[{path: b.csv, max_length: 9}]", "Set data.max_length"),
        ("train.steps=3;train.epochs=2", "both say how long"),
        ("train.warmup_steps=1.5", "less than 1"),
        ("gradient_accumulation_steps=4", "mean 'train.batch_size'.* x GPUs"),
        ("train.num_train_epochs=2", "mean 'train.epochs'"),
        ("epochs=2", "mean 'train.epochs'"),
        ("lora.r=2", "mean 'lora.rank'"),
        ("train.load_in_4bit=true", "mean 'model.quantize'.*nf4"),
        ("peft={r: 8, lora_alpha: 2}", "(?s)'lora.rank'.*'lora.alpha'"),
        ("sample_packing=true", "Remove it"),
    ],
)
def test_mistakes_say_what_to_write(overrides, message):
    with pytest.raises(UserError, match=message):
        load_recipe(DEMO, overrides.split(";"))


def test_another_trainers_file_is_answered_key_by_key(tmp_path):
    (tmp_path / "theirs.yaml").write_text(
        "base_model: a/b\ndatasets:\n- path: x\ntraining:\n  num_epochs: 2\n  lr: 1\n"
    )
    with pytest.raises(UserError, match=r"(?s)'model.path'.*'data.path'.*line 5.*'train.epochs'.*'train.lr'"):
        load_recipe("theirs.yaml")


def test_every_answer_names_a_key_of_ours():
    assert {answer.key for answer in _ANSWERS} - {None} <= set(KEYS)
    names = [name for answer in _ANSWERS for name in answer.names.split()]
    assert len(names) == len(set(names))
    assert not set(names) & {key.rpartition(".")[2] for key in (*KEYS, *SECTIONS)}


@pytest.mark.parametrize("name", shipped_recipes())
def test_epochs_and_steps_replace_each_other(name, tmp_path):
    by_epochs = load_recipe(name, ["train.epochs=2", "train.batch_size=8"])
    assert Schedule(by_epochs.train, rows_per_epoch=21).steps == 6
    (tmp_path / "saved.yaml").write_text(dump_recipe(by_epochs))
    assert load_recipe("saved.yaml") == by_epochs
    assert Schedule(load_recipe("saved.yaml", ["train.steps=9"]).train, rows_per_epoch=21).steps == 9
    assert load_recipe("saved.yaml", ["train.epochs=null"]).train.steps == 100


def test_fractions_are_exact_and_each_epochs_end_is_evaluated():
    def schedule(rows, *overrides):
        return Schedule(load_recipe(DEMO, ["train.eval_every=null", *overrides]).train, rows)

    assert schedule(800, "train.epochs=0.07").steps == 7
    assert schedule(800, "train.epochs=1", "train.warmup_steps=0.07").warmup_steps == 7
    assert list(filter(schedule(20, "train.epochs=3.5").evaluates, range(1, 10))) == [3, 5, 8, 9]
    assert "before its 3 steps of warm-up" in schedule(8, "train.epochs=2").summary()
