"""Several sources with weights: which rows each step gets, and which are held out."""

from collections import Counter

import pytest

from lora_bridge.data.order import batch_indices, mixed_batch
from lora_bridge.data.sft import load_sft_data
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection
from tests.data.tiny_tokenizer import write_rows


def texts_file(path, count):
    return write_rows(path, [{"text": f"{path.stem} {number}"} for number in range(count)])


def texts(rows, tokenizer):
    return [tokenizer.decode(row.token_ids, skip_special_tokens=True) for row in rows]


def stream(sizes, quotas, batch_size, count, shuffle=True):
    steps = range(1, count // batch_size + 2)
    return [row for step in steps for row in mixed_batch(sizes, quotas, batch_size, step, seed=3, shuffle=shuffle)][
        :count
    ]


@pytest.mark.parametrize("shuffle", [True, False])
def test_each_epoch_has_its_quotas_and_a_fractional_weight_goes_round_all_rows(shuffle):
    sizes, quotas = [7, 5, 9, 4], [7, 10, 3, 6]
    rows = stream(sizes, quotas, 5, 6 * 26, shuffle)
    assert rows == stream(sizes, quotas, 11, 6 * 26, shuffle)
    for start in range(0, len(rows), 26):
        epoch = Counter(rows[start : start + 26])
        assert Counter(source for source, _ in epoch.elements()) == dict(enumerate(quotas))
        assert [epoch[0, row] for row in range(7)] + [epoch[1, row] for row in range(5)] == [1] * 7 + [2] * 5
    assert Counter(rows) == {(s, row): 6 * quotas[s] // sizes[s] for s in range(4) for row in range(sizes[s])}
    assert (rows[:26] == sorted(rows[:26], key=lambda place: place[0])) != shuffle


def test_a_small_weight_takes_a_fair_sample_of_a_sorted_file():
    assert max(row for _, row in stream([1000], [20], 20, 20)) > 500


def test_one_file_keeps_its_order_and_fingerprint_however_it_is_listed(tmp_path, tokenizer):
    path = texts_file(tmp_path / "a.jsonl", 11)
    plain, listed = (load_sft_data(DataSection(path=value), tokenizer).train for value in (path, [path]))
    assert plain.fingerprint == listed.fingerprint == plain.splits["a.jsonl"].fingerprint
    for step in range(1, 9):
        expected = batch_indices(11, 4, step, seed=2, shuffle=True)
        assert [row for _, row in listed.places(4, step, seed=2, shuffle=True)] == expected
    doubled = load_sft_data(DataSection(path=[{"path": path, "weight": 2}]), tokenizer).train
    assert doubled.fingerprint != plain.fingerprint


def test_sources_have_their_own_shapes_and_held_out_rows(tmp_path, tokenizer):
    (tmp_path / "b.csv").write_text("Frage;Antwort\n" + "".join(f"q{n};r{n}\n" for n in range(6)))
    pairs = {"path": str(tmp_path / "b.csv"), "weight": 3, "columns": {"prompt": "Frage", "completion": "Antwort"}}
    whole = {"path": texts_file(tmp_path / "c.jsonl", 2), "eval_rows": 0, "name": "rare"}
    generated = {"path": "generated:arithmetic", "split": "test", "weight": 0.25}
    section = DataSection(path=[texts_file(tmp_path / "a.jsonl", 10), pairs, whole, generated], eval_rows=2)
    data = load_sft_data(section, tokenizer)
    sizes = {name: len(split) for name, split in data.train.splits.items()}
    assert sizes == {"a.jsonl": 8, "b.csv": 4, "rare": 2, "generated:arithmetic": 86}
    assert list(data.eval.splits) == ["a.jsonl", "b.csv", "generated:arithmetic"]
    assert not {*texts(data.eval, tokenizer)} & {*texts(data.train, tokenizer)}
    assert texts(data.eval[data.eval.slices()["b.csv"]], tokenizer) == texts(data.eval.splits["b.csv"], tokenizer)
    assert data.train.rows_per_epoch == 8 + 12 + 2 + 22
    assert "b.csv: weight 3, 12 rows, 27.3% of the rows" in data.summary()


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_held_out_file_is_read_once_and_leaves_every_glob(tmp_path, tokenizer, is_shared):
    texts_file(tmp_path / "x1.jsonl", 3)
    held_out = {"eval_path": texts_file(tmp_path / "x2.jsonl", 4), "eval_rows": 2}
    other = {"path": texts_file(tmp_path / "y.jsonl", 1)} | ({} if is_shared else held_out)
    data = load_sft_data(
        DataSection(path=[f"{tmp_path}/x*.jsonl", other], **(held_out if is_shared else {})), tokenizer
    )
    assert texts(data.train, tokenizer) == ["x1 0", "x1 1", "x1 2", "y 0"]
    assert texts(data.eval, tokenizer) == ["x2 0", "x2 1"]


def test_likely_mistakes_are_named(tmp_path, tokenizer, capsys):
    path = texts_file(tmp_path / "a.jsonl", 200)
    data = load_sft_data(DataSection(path=[{"path": path, "weight": w} for w in (70, 30)]), tokenizer)
    assert list(data.train.splits) == ["a.jsonl#1", "a.jsonl#2"]
    printed = capsys.readouterr().out
    assert "is in both a.jsonl#1 and a.jsonl#2" in printed
    assert "Every weight in data.path is above 1" in printed
    with pytest.raises(UserError, match="Divide them all"):
        load_sft_data(DataSection(path=[{"path": path, "weight": 1e6}]), tokenizer)
    with pytest.raises(UserError, match="'same' is taken"):
        load_sft_data(DataSection(path=[{"path": path, "name": "same"}] * 2), tokenizer)
