"""Counts, held-out rows, the cache, prompts and the order of rows."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
import pytest

from lora_bridge.data import store
from lora_bridge.data.order import batch_indices
from lora_bridge.data.prompts import load_prompt_data
from lora_bridge.data.sft import load_sft_data
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection
from tests.data.tiny_tokenizer import CHATML, chat, load_rows, make_tokenizer, supervised_texts, write_rows

ROWS = [{"question": f"q{index}", "answer": str(index)} for index in range(20)]


def tokens(split):
    return [tuple(item.token_ids) for item in split]


def test_rows_that_are_left_out_are_counted(tmp_path, tokenizer):
    rows = [ROWS[0], {"prompt": "q", "output": "x" * 99}, {"prompt": "q" * 99, "output": "x"}, {"messages": chat("q")}]
    rows.append({"question": "q", "answer": " "})
    skipped = load_rows(tmp_path, rows, tokenizer, max_length=40)
    assert skipped.summary() == "1 rows kept, 2 too long, 2 with nothing to supervise"
    cut = load_rows(tmp_path, rows, tokenizer, max_length=40, too_long="truncate")
    assert cut.summary() == "2 rows kept, 1 too long, 2 with nothing to supervise, 1 cut to data.max_length"
    assert len(cut[1]) == len(cut[1].supervised) == 40
    assert set(supervised_texts(cut[1], tokenizer)[0]) == {"x"}
    with pytest.raises(UserError, match=r"line 2: the row has \d+ tokens"):
        load_rows(tmp_path, rows, tokenizer, max_length=40, too_long="error")
    with pytest.raises(UserError, match=r"No row .* is left: 3 too long"):
        load_rows(tmp_path, rows, tokenizer, max_length=4)


def test_held_out_rows(tmp_path, tokenizer):
    path = write_rows(tmp_path / "rows.jsonl", ROWS)
    whole = load_sft_data(DataSection(path=path), tokenizer)
    assert whole.eval is None
    parted = load_sft_data(DataSection(path=path, eval_rows=5), tokenizer)
    assert len(parted.eval) == 5
    assert sorted(tokens(parted.train) + tokens(parted.eval)) == sorted(tokens(whole.train))
    assert len({whole.train.fingerprint, parted.train.fingerprint, parted.eval.fingerprint}) == 3
    separate = load_sft_data(DataSection(path=path, eval_path=path, eval_rows=5), tokenizer)
    assert (len(separate.train), tokens(separate.eval)) == (20, tokens(whole.train)[:5])
    with pytest.raises(UserError, match="leaves none"):
        load_sft_data(DataSection(path=path, eval_rows=20), tokenizer)


@pytest.fixture
def builds(monkeypatch):
    folders = []
    write = store._write
    monkeypatch.setattr(store, "_write", lambda folder, produce: (folders.append(folder), write(folder, produce)))
    return folders


def test_one_caller_builds_and_the_others_reuse(builds):
    section = DataSection(path="generated:arithmetic")
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(lambda t: load_sft_data(section, t).train, [make_tokenizer() for _ in range(4)]))
    assert len(builds) == 1
    assert all(tokens(data) == tokens(loaded[0]) for data in loaded)


def test_every_input_is_in_the_cache_key(tmp_path, tokenizer):
    larger = make_tokenizer()
    larger.add_tokens(["q1"])
    variants = [
        load_rows(tmp_path, ROWS, tokenizer),
        load_rows(tmp_path, ROWS[::-1], tokenizer),
        load_rows(tmp_path, ROWS, larger),
        load_rows(tmp_path, ROWS, make_tokenizer("!" + CHATML)),
        load_rows(tmp_path, ROWS, tokenizer, system_prompt="S"),
        load_rows(tmp_path, ROWS, tokenizer, max_length=24),
        load_rows(tmp_path, ROWS, tokenizer, columns={"prompt": "answer", "completion": "question"}),
    ]
    assert len({data.fingerprint for data in variants}) == len(variants)


@pytest.mark.parametrize("name", ["tokens.bin", "meta.json"])
def test_a_damaged_entry_is_rebuilt(name, tmp_path, tokenizer, cache, builds):
    before = tokens(load_rows(tmp_path, ROWS, tokenizer))
    next(cache.rglob(name)).write_bytes(b"1234")
    assert tokens(load_rows(tmp_path, ROWS, tokenizer)) == before
    assert len(builds) == 2


def test_unusable_cache_folder(tmp_path, tokenizer, cache):
    cache.touch()
    with pytest.raises(UserError, match="LORA_BRIDGE_CACHE"):
        load_rows(tmp_path, ROWS, tokenizer)


@pytest.mark.parametrize("name", ["arithmetic", "orders", "mixed"])
def test_generated_splits_share_no_prompt(name, tokenizer):
    section = DataSection(path=f"generated:{name}", eval_split="test")
    prompts, samples = load_prompt_data(section, tokenizer), load_sft_data(section, tokenizer)
    assert set(tokens(prompts.train)).isdisjoint(tokens(prompts.eval))
    for prompt, sample in zip(prompts.eval, samples.eval, strict=True):
        assert tokenizer.decode(sample.token_ids) == f"{tokenizer.decode(prompt.token_ids)}{prompt.label}<|im_end|>\n"


@pytest.mark.parametrize(
    ("row", "columns", "label"),
    [
        ({"question": "q", "answer": "So 1+1.\n#### 1,002"}, {}, "1,002"),
        ({"prompt": "q", "label": "007"}, {}, "007"),
        ({"messages": chat("q"), "label": 4}, {}, "4"),
        ({"messages": chat("q", "b")}, {}, "b"),
        ({"problem": "q", "solution": "long", "answer": "2"}, {}, "2"),
        ({"x": "q", "y": "5", "label": "unused"}, {"prompt": "x", "label": "y"}, "5"),
        ({"prompt": "q", "gold": "5", "answer": "unused"}, {"completion": "gold"}, "5"),
        ({"prompt": "q", "label": ["5"]}, {}, "5"),
        ({"prompt": "q", "completion": chat("unused", "5")[1:]}, {}, "5"),
        ({"prompt": "q"}, {}, None),
    ],
)
def test_prompt_shapes(row, columns, label, tmp_path, tokenizer):
    section = DataSection(path=write_rows(tmp_path / "rows.jsonl", [row]), columns=columns)
    prompt = load_prompt_data(section, tokenizer).train[0]
    assert tokenizer.decode(prompt.token_ids) == "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    assert (prompt.label, prompt.fields["prompt"]) == (label, "q")


def test_a_row_that_lacks_its_label_is_named(tmp_path, tokenizer):
    section = DataSection(path=write_rows(tmp_path / "rows.jsonl", [ROWS[0], {"question": "q"}]))
    with pytest.raises(UserError, match="line 2: field 'answer' is missing"):
        load_prompt_data(section, tokenizer)


def test_verl_parquet_and_long_prompts(tmp_path, tokenizer):
    common = {"data_source": "openai/gsm8k", "reward_model": {"ground_truth": "72"}, "extra_info": {"index": 3}}
    rows = [{"prompt": chat(text), **common} for text in ("q", "q" * 99)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "verl.parquet")
    section = DataSection(path=str(tmp_path / "verl.parquet"), max_length=30)
    data = load_prompt_data(section, tokenizer).train
    assert (data[0].label, data[0].fields) == ("72", {**common, "prompt": "q"})
    assert data.summary() == "1 rows kept, 1 too long; columns that only a reward can read: 'data_source', 'extra_info'"
    cut = load_prompt_data(section.model_copy(update={"too_long": "truncate"}), tokenizer).train[1]
    assert len(cut.token_ids) == 30
    assert tokenizer.decode(cut.token_ids).endswith("<|im_start|>assistant\n")


@pytest.mark.parametrize("batch_size", [1, 7, 50])
def test_each_epoch_has_every_row_once(batch_size):
    def stream(**order):
        return [row for step in range(1, 70) for row in batch_indices(23, batch_size, step, **order)][:69]

    shuffled = stream(seed=1, shuffle=True)
    epochs = [tuple(shuffled[start : start + 23]) for start in (0, 23, 46)]
    assert all(sorted(epoch) == list(range(23)) for epoch in epochs)
    assert len(set(epochs)) == 3
    assert shuffled == batch_indices(23, 69, 1, seed=1, shuffle=True) != stream(seed=2, shuffle=True)
    assert stream(seed=1, shuffle=False) == list(range(23)) * 3


def test_checking_imports_nothing_heavy():
    code = """
import sys
from lora_bridge.data import check, order, prompts, sft
check.check_data(sft.DataSection(path="generated:orders", eval_path="owner/name"), sft.SFT_ROWS)
assert not {"torch", "transformers", "datasets", "pyarrow"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_file_that_grows_while_it_is_tokenised_is_not_cached(tmp_path, tokenizer, monkeypatch):
    write = store._write

    def grow_then_write(folder, produce):
        write_rows(tmp_path / "rows.jsonl", ROWS)
        write(folder, produce)

    with monkeypatch.context() as patch:
        patch.setattr(store, "_write", grow_then_write)
        with pytest.raises(UserError, match="changed while it was being read"):
            load_rows(tmp_path, ROWS[:5], tokenizer)
    assert len(load_rows(tmp_path, ROWS[:5], tokenizer)) == 5


def test_an_entry_of_an_older_format_is_not_used(tmp_path, tokenizer, cache, builds):
    load_rows(tmp_path, ROWS, tokenizer)
    next(cache.glob("data-v*")).replace(cache / "data-v1")
    load_rows(tmp_path, ROWS, tokenizer)
    assert len(builds) == 2
