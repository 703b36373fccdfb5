"""Folders and globs: which files are read, in what order, and what is said of the others."""

import json
import re

import pytest

from lora_bridge.data.sft import load_sft_data
from lora_bridge.data.sources import DatasetSource, find_sources
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection
from tests.data.tiny_tokenizer import load_rows

NOT_ROWS = {"stats.json": '{"rows": 3}', "notes.txt": "Made on Monday.", "make.py": "", ".hidden.jsonl": "{"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return tmp_path / "set"


def fill(folder, names):
    """Writes files whose one row is the file's own name."""
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        row = f"text\n{name}\n" if name.endswith(".csv") else json.dumps({"text": name})
        (folder / name).write_text(NOT_ROWS.get(name, row))


def texts(source):
    return " ".join(row.values["text"] for row in source.rows(lambda cells: "text" in cells))


def left_out(capsys):
    return " ".join(re.findall(r"leaves out (.*)\. To", capsys.readouterr().out)).replace(",", "")


@pytest.mark.parametrize(
    ("read", "others"),
    [
        ("chat.jsonl math.jsonl sft-train-v2.jsonl", ""),
        ("a.csv b.jsonl sub/c.json", "make.py notes.txt stats.json"),
        ("chat.jsonl", "dev.jsonl holdout.jsonl math_test.jsonl web_dev.jsonl"),
        ("chat.jsonl my_train.jsonl", "Held-Out.jsonl heldout/a.jsonl valset.jsonl web_dev.jsonl"),
        ("devices.jsonl my_train/a.jsonl", "test.jsonl"),
        ("heldout.jsonl", ""),
        ("train.jsonl", "all.jsonl test.jsonl"),
        ("Train.jsonl", "Test.jsonl"),
        ("a_train.jsonl", "a_dev.jsonl raw.jsonl"),
        ("a_train.jsonl", "b_dev.jsonl stats.json"),
        ("train/a.jsonl train/b_test.jsonl", "raw.jsonl"),
        ("a.jsonl", "a.csv"),
    ],
)
def test_each_file_is_read_or_named(read, others, folder, capsys):
    fill(folder, f"{read} {others} .hidden.jsonl README.md")
    source, _ = find_sources(DataSection(path=str(folder)))
    assert texts(source) == texts(source) == read
    assert left_out(capsys) == others


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("b.jsonl a/z.jsonl a-1.jsonl 10.jsonl 9.jsonl", "train train[1:3] train[:40%]+train[-1:]"),
        (
            "a_train.jsonl train_2.jsonl x/train.jsonl training.jsonl dev.jsonl a_eval.jsonl",
            "train validation test all",
        ),
        ("my_train/a.jsonl train/b.jsonl test/train.jsonl", "train test"),
        ("data/train_sft-00000-of-00001.jsonl data/extra-00000-of-00001.jsonl", "train_sft extra"),
    ],
)
def test_splits_have_the_rows_and_the_order_that_datasets_gives(names, splits, folder):
    fill(folder, names)
    for split in splits.split():
        source, _ = find_sources(DataSection(path=str(folder), split=split))
        assert not isinstance(source, DatasetSource)
        assert texts(source) == texts(DatasetSource(str(folder), None, split))


@pytest.mark.parametrize(
    ("names", "added"),
    [
        ("sft_train.jsonl raw.jsonl x/more.jsonl heldout.jsonl stats.json", ["raw.jsonl, x/more.jsonl"]),
        ("chat.jsonl raw.jsonl", []),
        ("train.jsonl raw.jsonl", []),
    ],
)
def test_files_that_join_a_training_file_are_named(names, added, folder, capsys):
    fill(folder, names)
    texts(find_sources(DataSection(path=str(folder)))[0])
    assert re.findall(r"'train' in their names, (.*)\. To", capsys.readouterr().out) == added


def test_each_file_gives_what_it_gives_alone(folder, tmp_path, tokenizer):
    folder.mkdir()
    (folder / "a.jsonl").write_text('{"prompt": "q", "completion": 2}\n{"prompt": "q", "completion": 2.50}')
    (folder / "b.jsonl").write_text('{"prompt": "q", "completion": 12345678901234567, "id": 1}')
    (folder / "c.csv").write_text("question;answer\nq;007\n")
    rows = [{"prompt": "q", "completion": answer} for answer in ("2", "2.50", "12345678901234567", "007")]
    expected = load_rows(tmp_path, rows, tokenizer).fingerprint
    for path in (folder, folder / "*"):
        assert load_sft_data(DataSection(path=str(path)), tokenizer).train.fingerprint == expected
    (folder / "c.csv").write_text("question;answer\nq;008\n")
    assert load_sft_data(DataSection(path=str(folder)), tokenizer).train.fingerprint != expected


def test_held_out_files_are_neither_trained_on_nor_warned_of(folder, capsys):
    fill(folder, "chat.jsonl web_dev.jsonl")
    for keys in ({"eval_split": "validation"}, {"eval_path": str(folder / "web_dev.jsonl")}):
        sources = find_sources(DataSection(path=str(folder), **keys))
        assert list(map(texts, sources)) == ["chat.jsonl", "web_dev.jsonl"]
    assert not left_out(capsys)


def test_a_glob_takes_no_notice_of_splits(folder, capsys):
    fill(folder, "test.jsonl train.jsonl x/a.jsonl notes.txt")
    source, _ = find_sources(DataSection(path=f"{folder}/**/*"))
    assert texts(source) == "test.jsonl train.jsonl x/a.jsonl"
    assert left_out(capsys) == "notes.txt"


def test_a_data_card_decides_the_splits(folder):
    fill(folder, "a.jsonl b.jsonl")
    (folder / "README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: b.jsonl\n---\n")
    assert texts(find_sources(DataSection(path=str(folder)))[0]) == "b.jsonl"


@pytest.mark.parametrize(
    ("names", "path", "keys", "message"),
    [
        ("test.jsonl", "", {}, r"split 'train' \(it has test: test.jsonl\)"),
        ("test.jsonl heldout.jsonl", "", {}, "is of the split 'train'"),
        ("make.py", "", {}, "has no JSONL"),
        ("stats.json", "", {}, "stats.json, line 1: no field holds"),
        ("a.jsonl", "", {"split": "train[x]"}, "Cannot slice"),
        ("a.jsonl", "*.csv", {}, r"no file matches .*\*.csv"),
        ("a.jsonl", "*.jsonl", {"eval_split": "test"}, "has no splits"),
    ],
)
def test_refusals(names, path, keys, message, folder, tokenizer):
    fill(folder, names)
    with pytest.raises(UserError, match=message):
        load_sft_data(DataSection(path=str(folder / path), **keys), tokenizer)
