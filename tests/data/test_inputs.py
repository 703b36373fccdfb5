"""Files as people save them, and rows in each shape."""

import bz2
import gzip
import json
import lzma
import random

import pyarrow
import pyarrow.parquet
import pytest

from lora_bridge.data import json_rows
from lora_bridge.data.check import check_data
from lora_bridge.data.files import read_file
from lora_bridge.data.rows import MAX_ROW_CHARS
from lora_bridge.data.sft import SFT_ROWS, load_sft_data
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection
from tests.data.tiny_tokenizer import chat, load_rows, supervised_texts

PAIRS = [("Café, or\ntea?", "007"), ('Say "x"; go', "1.50")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(mark=",", header=("question", "answer")):
    return f'{mark.join(header)}\n"Café, or\ntea?"{mark}007\n"Say ""x""; go"{mark}1.50\n'


FORMS = {
    "plain.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-no-bom.jsonl": JSONL.encode("utf-16-be"),
    "blank.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "no-newline.jsonl": JSONL.rstrip(),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.jsonl": json.dumps(ROWS),
    "pretty.json": json.dumps(ROWS, indent=2),
    "lines.json": JSONL,
    "no suffix é": JSONL,
    "case.jsonl": JSONL.replace('"question"', '" Question"').replace('"answer"', '"ANSWER "'),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "plain.csv": table(),
    "excel.csv": ("sep=;\n" + table(";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs.txt": table("\t").encode("utf-16"),
    "spaced.csv": table(", ", ("Question", "ANSWER")),
    "title.csv": "My questions, 2024,\n\n" + table() + ",\n",
    "zipped.csv.gz": gzip.compress(table().encode()),
    "zipped.jsonl.bz2": bz2.compress(JSONL.encode()),
    "zipped.tsv.xz": lzma.compress(table("\t").encode()),
    "zipped.jsonl.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
    "western.csv": table(";").replace("\n", "\r\n").encode("cp1252"),
}


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def assert_pairs(data, tokenizer):
    expected = [tokenizer.apply_chat_template(chat(*pair), tokenize=False) for pair in PAIRS]
    assert [tokenizer.decode(sample.token_ids) for sample in data] == expected
    assert [supervised_texts(sample, tokenizer) for sample in data] == [[f"{a}<|im_end|>"] for _, a in PAIRS]


@pytest.mark.parametrize("name", FORMS)
def test_file_forms(name, tmp_path, tokenizer, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path / name, FORMS[name])
    section = DataSection(path=f"~/{name}")
    check_data(section, SFT_ROWS)
    data = load_sft_data(section, tokenizer).train
    assert_pairs(data, tokenizer)
    assert data.fingerprint == load_rows(tmp_path, ROWS, tokenizer).fingerprint


def read_values(path):
    return [row.values for row in read_file(path, lambda cells: "question" in cells or cells == ["Text"])]


def test_windows_1252_is_found_late_in_a_file_and_reported(tmp_path, capsys):
    write(tmp_path / "late.csv", ("question,answer\n" + f"{'q' * 9999},a\n" * 300 + "“Größe”,5 €\n").encode("cp1252"))
    assert read_values(tmp_path / "late.csv")[-1] == {"question": "“Größe”", "answer": "5 €"}
    assert "late.csv is not UTF-8, and is read as Windows-1252: '“Größe”,5 €'" in capsys.readouterr().out


@pytest.mark.parametrize(
    "cells",
    [[('"Hi" he said', "a"), ('"All of it"', 'b ""c""')], [('"Never closed', "a"), ('5"', "b")]],
)
def test_quotes_in_a_tsv_that_was_written_without_quoting_are_text(cells, tmp_path):
    write(tmp_path / "raw.tsv", "question\tanswer\n" + "".join(f"{q}\t{a}\n" for q, a in cells))
    assert read_values(tmp_path / "raw.tsv") == [{"question": q, "answer": a} for q, a in cells]


def test_quotes_in_a_tsv_from_a_spreadsheet_are_not_text(tmp_path):
    write(tmp_path / "sheet.tsv", 'question\tanswer\n"""Hi"" he said"\t"a, b"\n')
    assert read_values(tmp_path / "sheet.tsv") == [{"question": '"Hi" he said', "answer": "a, b"}]


def test_lines_above_the_header_are_reported(tmp_path, capsys):
    write(tmp_path / "title.csv", FORMS["title.csv"])
    assert read_values(tmp_path / "title.csv") == ROWS
    assert "header on line 3. What is above it is left out: 'My questions, 2024,'" in capsys.readouterr().out


def test_a_text_file_gives_a_row_for_each_line(tmp_path):
    lines = ['[1] "One", two; three', "Text", "\tIndented. "]
    write(tmp_path / "corpus.txt", "\r\n\r\n".join(lines))
    assert read_values(tmp_path / "corpus.txt") == [{"text": line} for line in lines]


def parts(text):
    return [{"type": "text", "text": text[:2]}, {"type": "text", "text": text[2:]}]


SHAPES = {
    "messages": lambda q, a: {"messages": chat(q, a), "prompt": "unused"},
    "messages as text": lambda q, a: {"messages": json.dumps(chat(q, a))},
    "messages and a response": lambda q, a: {"messages": chat(q), "response": a},
    "parts": lambda q, a: {"messages": chat(parts(q), parts(a))},
    "roles": lambda q, a: {"Messages": [{"Role": " User", "Content": q}, {"Role": "ASSISTANT ", "Content": a}]},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a, "text": "unused"},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_row_shapes_in_json_and_parquet(shape, tmp_path, tokenizer):
    rows = [SHAPES[shape](*pair) for pair in PAIRS]
    assert_pairs(load_rows(tmp_path, rows, tokenizer), tokenizer)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert_pairs(load_sft_data(DataSection(path=str(tmp_path / "rows.parquet")), tokenizer).train, tokenizer)


def test_named_columns(tmp_path, tokenizer):
    rows = [{"My Ask": q, "gold": {"text": a}, "answer": "unused"} for q, a in PAIRS]
    assert_pairs(
        load_rows(tmp_path, rows, tokenizer, columns={"prompt": "my ask", "completion": "gold.text"}), tokenizer
    )


def test_a_named_prompt_keeps_its_context(tmp_path, tokenizer):
    rows = [{"ask": "Who?", "context": "Ann left.", "answer": "Ann"}]
    sample = load_rows(tmp_path, rows, tokenizer, columns={"prompt": "ask"})[0]
    assert "Who?\n\nAnn left." in tokenizer.decode(sample.token_ids)


def test_a_named_completion_cannot_follow_an_answer(tmp_path, tokenizer):
    with pytest.raises(UserError, match=r"line 1.*already ends with an answer"):
        load_rows(tmp_path, [{"messages": chat("q", "a"), "gold": "b"}], tokenizer, columns={"completion": "gold"})


def test_alpaca_input_history_and_system(tmp_path, tokenizer):
    row = {"instruction": "Add", "input": "1 2", "output": 3, "history": [["Hi", "Yo"]], "system": "S"}
    messages = [{"role": "system", "content": "S"}, *chat("Hi", "Yo", "Add\n\n1 2", "3")]
    sample = load_rows(tmp_path, [row], tokenizer)[0]
    assert tokenizer.decode(sample.token_ids) == tokenizer.apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize("indent", [None, 1])
def test_json_is_read_across_chunk_ends(indent, tmp_path, monkeypatch):
    rng = random.Random(0)
    rows = [{"a": "".join(rng.choices('x\n"]},😀', k=rng.randrange(30))), "b": [1.5e-7, True, None]} for _ in range(50)]
    path = write(tmp_path / "rows.json", json.dumps(rows, indent=indent))
    for size in range(1, 12):
        monkeypatch.setattr(json_rows, "_CHUNK_CHARS", size)
        with open(path) as stream:
            assert [row.values for row in json_rows.read_json_rows(stream, "")] == rows


BAD = {
    "syntax.jsonl": (JSONL + '\n{"question": "q" "answer": 1}\n', "line 4: not valid JSON"),
    "cut.jsonl": (JSONL + '{"question": "q', "line 3: not valid JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "no closing"),
    "missing.jsonl": (JSONL + '{"question": "q"}', "line 3: no field holds the completion"),
    "lost.jsonl": (
        '{"input": "i", "output": "o"}\n{"instruction": "q", "input": "i", "output": "o"}',
        "line 1: field 'instruction' is missing",
    ),
    "null.json": ('[{"question": "q", "answer": null}]', r"line 1 \(row 1\): field 'answer' is missing"),
    "nan.jsonl": ('{"question": "q", "answer": NaN}', "field 'answer' is missing"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "'text' appears twice"),
    "twins.jsonl": ('{"text": "a", "Text": "b"}', "differ only in letter case"),
    "ambiguous.csv": ("problem,solution,answer\na,b,c\n", "Choose one with data.columns.completion"),
    "role.jsonl": ('{"messages": [{"role": "usr", "content": "q"}]}', r"line 1: field 'messages\[0\].role'"),
    "image.jsonl": (json.dumps({"messages": chat([{"type": "image"}])}), "type 'image'"),
    "cyrillic.csv": (b"question,answer\n\xcf\xf0\xe8\xe2\xe5\xf2,a\n", "line 2: field 'question' is not valid UTF-8"),
    "mixed.csv": (table().encode() + b"\xe9,a\n", "line 5: field 'question' is not valid UTF-8"),
    "latin.jsonl": (JSONL.encode("cp1252"), "line 1: field 'question' is not valid UTF-8"),
    "unknown.txt": ("a\tb\n1\t2\n", "The row has 'a', 'b'"),
    "quote.tsv": (table("\t") + '"a\tb\n', "line 5: not valid CSV"),
    "cut.jsonl.zst": (FORMS["zipped.jsonl.zst"][:-9], "Cannot read"),
    "cut.jsonl.bz2": (FORMS["zipped.jsonl.bz2"][:-9], "Cannot read"),
    "ragged.csv": (table() + "a,b,c\n", "line 5: the row has 3 cells"),
    "short.csv": (table() + "a\n", "line 5: field 'answer' is missing"),
    "quote.csv": (table() + '"a,b\nc,d\n', "line 5: not valid CSV"),
    "unknown.csv": ("a;b\n1;2\n", "The row has 'a', 'b'"),
    "empty.jsonl": ("\n", "has no rows"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "Cannot read"),
    "cut.parquet": (b"PAR1abc", "not a whole Parquet file"),
    "book.xlsx": (b"PK\x03\x04", "Excel workbook"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "nested more than 64"),
    "deeper.jsonl": ('{"x": ' + "[" * 100_000, "nested more than 64"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_named(name, tmp_path, tokenizer):
    content, message = BAD[name]
    section = DataSection(path=write(tmp_path / name, content))
    for read in (lambda: check_data(section, SFT_ROWS), lambda: load_sft_data(section, tokenizer)):
        with pytest.raises(UserError, match=message) as caught:
            read()
        assert name in str(caught.value)


@pytest.mark.parametrize(("name", "start"), [("big.jsonl", '{"text": "'), ("big.csv", "text\n")])
def test_row_size_limit(name, start, tmp_path):
    with pytest.raises(UserError, match="over the limit"):
        check_data(DataSection(path=write(tmp_path / name, start + "x" * (MAX_ROW_CHARS + 1))), SFT_ROWS)


def test_missing_file_names_its_neighbour(tmp_path):
    path = write(tmp_path / "train.jsonl", JSONL)
    with pytest.raises(UserError, match=r"data.eval_path: there is no file .* Did you mean 'train.jsonl'"):
        check_data(DataSection(path=path, eval_path=str(tmp_path / "trian.jsonl")), SFT_ROWS)
    with pytest.raises(UserError, match="has no splits"):
        check_data(DataSection(path=path, eval_split="test"), SFT_ROWS)


def test_data_set_folder(tmp_path, tokenizer, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    folder = tmp_path / "set"
    folder.mkdir()
    for split, rows in (("train", ROWS), ("test", ROWS[::-1])):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{split}.parquet")
    datasets.load_dataset(str(folder)).save_to_disk(tmp_path / "saved")
    for path in (folder, tmp_path / "saved"):
        data = load_sft_data(DataSection(path=str(path), eval_split="test"), tokenizer)
        assert_pairs(data.train, tokenizer)
        assert_pairs(data.eval[::-1], tokenizer)
    with pytest.raises(UserError, match="Cannot load the data set"):
        load_sft_data(DataSection(path=str(tmp_path / "saved"), split="absent"), tokenizer)
