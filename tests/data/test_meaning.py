"""Rows whose meaning is plain give the tokens of the same row in its usual form. The others are reported or refused."""

import json

import numpy as np
import pandas
import pytest

from lora_bridge.data.prompts import load_prompt_data
from lora_bridge.data.python_text import parse_python_text
from lora_bridge.data.sft import load_sft_data
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection
from tests.data.tiny_tokenizer import (
    chat,
    load_rows,
    make_tokenizer,
    supervised_texts,
    tokenizer_for,
    trl_template,
    write_rows,
)

CLEAN = "rows kept, 0 too long, 0 with nothing to supervise"
SCHEMA = {"name": "tide", "description": "Tides.", "parameters": {"type": "object", "properties": {}}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments=None):
    return {
        "id": f"id_{name}",
        "type": "function",
        "function": {"name": name, "arguments": arguments or {"at": "Oslo"}},
    }


def calling(*calls):
    return say("assistant", "", tool_calls=list(calls))


def assert_renders(folder, template, row, messages, guess=None, **arguments):
    """The row must give what transformers renders for `messages`, with nothing to report but `guess`."""
    tokenizer = tokenizer_for(trl_template(template).replace('strftime_now("%Y-%m-%d")', '"today"'))
    data = load_rows(folder, [row], tokenizer)
    assert tokenizer.decode(data[0].token_ids) == tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
    counted = f", 1 {guess} (first: {folder / 'rows.jsonl'}, line 1)" if guess else ""
    assert data.summary() == f"1 {CLEAN}{counted}"
    return supervised_texts(data[0], tokenizer)


@pytest.mark.parametrize(
    ("template", "given", "expected"),
    [
        ("qwen3", [say("developer", "D")], [say("system", "D")]),
        ("phi3", [say("developer", "D")], [say("system", "D")]),
        ("gptoss", [say("developer", "D")], [say("developer", "D")]),
        ("gptoss", [say("system", "S"), say("developer", "D")], [say("system", "S\n\nD")]),
        ("qwen3", [say("system", "S"), say("developer", "D")], [say("system", "S"), say("system", "D")]),
    ],
)
def test_instructions(template, given, expected, tmp_path):
    assert_renders(tmp_path, template, {"messages": given + chat("q", "b")}, expected + chat("q", "b"))


def test_a_prompt_keeps_its_developer_message(tmp_path):
    tokenizer = make_tokenizer(trl_template("qwen3"))
    path = write_rows(tmp_path / "rows.jsonl", [{"messages": [say("developer", "D"), *chat("q")]}])
    prompt = load_prompt_data(DataSection(path=path), tokenizer).train[0]
    assert tokenizer.decode(prompt.token_ids).startswith("<|im_start|>system\nD<|im_end|>")


@pytest.mark.parametrize(
    "flag", [{"loss": False}, {"loss": "false"}, {"loss_weight": 0.0}, {"step_loss_mask": 0}, {"masked": True}]
)
def test_a_flagged_turn_is_not_learnt(flag, tmp_path):
    messages = [say("user", "q"), say("assistant", "b", **flag), say("user", "r"), say("assistant", "c", loss=True)]
    assert assert_renders(tmp_path, "qwen2_5", {"messages": messages}, chat(*"qbrc")) == ["c<|im_end|>"]


HISTORIES = [
    [["h", "i"]],
    chat("h", "i"),
    [{"user": "h", "bot": "i"}],
    [{"response": "i", "query": "h"}],
    '[["h", "i"]]',
    "[('h', 'i')]",
]


@pytest.mark.parametrize("history", HISTORIES, ids=str)
@pytest.mark.parametrize("row", [{"query": "q", "response": "b"}, {"messages": chat("q", "b")}], ids=["pair", "chat"])
def test_history(row, history, tmp_path):
    row = row | {"history": history, "system": "S"}
    assert assert_renders(tmp_path, "qwen2_5", row, [say("system", "S"), *chat(*"hiqb")]) == ["b<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"instruction": "q", "input": "", "context": "C", "output": "b"}, ["q\n\nC"]),
        ({"instruction": "q", "input": "I", "context": "C", "output": "b"}, ["q\n\nI\n\nC"]),
        ({"question": "q", "context": ["C", "D"], "answer": "b"}, ["q\n\nC\n\nD"]),
        ({"question": "q", "context": chat("h", "i"), "answer": "b"}, ["h", "i", "q"]),
        ({"messages": chat("q", "b"), "context": "C"}, ["q\n\nC"]),
    ],
)
def test_context(row, texts, tmp_path):
    assert_renders(tmp_path, "qwen2_5", row, chat(*texts, "b"))


@pytest.mark.parametrize(
    ("more", "texts", "guess"),
    [
        (
            {"context": {"title": "é"}},
            ['q\n\n{"title": "é"}'],
            "an object in 'context' that is added to the prompt as JSON",
        ),
        ({"context": [{"a": 1}]}, ['q\n\n{"a": 1}'], "an object in 'context' that is added to the prompt as JSON"),
        (
            {"history": ["h", "i"]},
            "hiq",
            "a list of texts in 'history' that is read as turns of the user and the assistant",
        ),
    ],
)
def test_a_guess_at_the_background_is_counted(more, texts, guess, tmp_path):
    assert_renders(tmp_path, "qwen2_5", {"question": "q", "answer": "b", **more}, chat(*texts, "b"), f"have {guess}")


@pytest.mark.parametrize("context", [{"tests": ["f() == 1"], "gold": 1}, [{"gold": 1}]], ids=["object", "objects"])
@pytest.mark.parametrize("row", [{"prompt": "q"}, {"messages": chat("q")}], ids=["prompt", "chat"])
def test_an_object_in_the_context_is_left_to_the_reward(row, context, tmp_path, tokenizer):
    path = write_rows(tmp_path / "rows.jsonl", [row | {"context": context}])
    data = load_prompt_data(DataSection(path=path), tokenizer).train
    assert tokenizer.decode(data[0].token_ids) == "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    assert data[0].fields == row | {"prompt": "q", "context": context}
    assert data.summary().endswith("columns that only a reward can read: 'context'")


@pytest.mark.parametrize("key", ["arguments", "parameters", "args"])
def test_older_tool_formats_and_a_result_that_is_an_object(key, tmp_path):
    ask = say("assistant", None, function_call={"name": "tide", key: '{"at":"Oslo"}'})
    row = {"messages": [*chat("q"), ask, say("function", {"é": [1]}, name="tide")], "functions": [SCHEMA]}
    expected = [*chat("q"), calling(call("tide")), say("tool", '{"é": [1]}')]
    assert_renders(tmp_path, "qwen2_5", row, expected, tools=[{"type": "function", "function": SCHEMA}])


@pytest.mark.parametrize(("given", "text"), [('{"at":"é"}', '{"at":"é"}'), ({"at": "é"}, '{"at": "é"}')])
def test_arguments_as_text_for_a_template_that_wants_them_so(given, text, tmp_path):
    row = {"messages": [*chat("q"), calling(call("tide", given))]}
    (learnt,) = assert_renders(tmp_path, "deepseekv3_v4", row, [*chat("q"), calling(call("tide", text))])
    assert text in learnt


TIDE, WIND = say("tool", "noon", tool_call_id="id_tide"), say("tool", "calm", name="wind")
TOGETHER = [calling(call("tide"), call("wind"))]
APART = [calling(call("tide")), calling(call("wind"))]


@pytest.mark.parametrize("results", [[TIDE, WIND], [WIND, TIDE]], ids=["in order", "reversed"])
@pytest.mark.parametrize(
    ("template", "asks", "expected"),
    [
        ("qwen2_5", TOGETHER, [*TOGETHER, TIDE, WIND]),
        ("qwen2_5", APART, [*APART, TIDE, WIND]),
        ("gptoss", TOGETHER, [APART[0], TIDE, APART[1], WIND]),
        ("gptoss", APART, [APART[0], TIDE, APART[1], WIND]),
        ("llama3_1", TOGETHER, [APART[0], TIDE, APART[1], WIND]),
    ],
)
def test_results_go_with_their_calls(template, asks, expected, results, tmp_path):
    start, end = chat("q"), [say("assistant", "b")]
    assert_renders(tmp_path, template, {"messages": start + asks + results + end}, start + expected + end)


@pytest.mark.parametrize("container", [list, np.array], ids=["list", "array"])
def test_messages_as_pandas_writes_them(container, tmp_path, tokenizer):
    question = "It's \"nan\" } {'a' array(\n"
    rows = [{"prompt": container(chat("h", "i", question)), "completion": container([say("assistant", "b")])}]
    pandas.DataFrame(rows).to_csv(tmp_path / "frame.csv", index=False)
    section = DataSection(path=str(tmp_path / "frame.csv"))
    expected = load_rows(tmp_path, [{"prompt": chat("h", "i", question), "completion": "b"}], tokenizer)
    assert load_sft_data(section, tokenizer).train.fingerprint == expected.fingerprint
    prompt = load_prompt_data(section, tokenizer).train[0]
    assert (prompt.fields["prompt"], prompt.label) == (question, "b")


def test_python_text_is_parsed_and_never_run(tmp_path):
    assert parse_python_text("[{'a': array(['x', 'y'], dtype=object), 'b': nan}\n {}]") == [
        {"a": ["x", "y"], "b": None},
        {},
    ]
    assert parse_python_text(f"[open({str(tmp_path / 'ran')!r}, 'w')]") is None
    assert not (tmp_path / "ran").exists()
    assert parse_python_text("[{'a': 1}, ..., {'a': 2}]") is None


@pytest.mark.parametrize("answer", ["[{'from': 'Oslo', 'to': 'Rome'}]", "[{'name': 'Ann', 'role': 'user'}]"])
def test_an_answer_that_only_looks_like_messages_stays_text(answer, tmp_path):
    assert_renders(tmp_path, "qwen2_5", {"prompt": "q", "completion": answer}, chat("q", answer))


def test_each_row_sets_its_own_template_variables(tmp_path):
    tokenizer = make_tokenizer(trl_template("qwen3"))
    row = {"messages": chat("q", "b")}
    rows = [row | {"chat_template_kwargs": {"enable_thinking": False}}, row, row | {"enable_thinking": "False"}]
    learnt = [supervised_texts(sample, tokenizer)[0] for sample in load_rows(tmp_path, rows, tokenizer)]
    assert learnt == ["b<|im_end|>", "<think>\n\n</think>\n\nb<|im_end|>", "b<|im_end|>"]
    row |= {"chat_template_kwargs": json.dumps({"reasoning_effort": "low"})}
    assert_renders(tmp_path, "gptoss", row, chat("q", "b"), reasoning_effort="low")


@pytest.mark.parametrize("empty", [None, "", float("nan")])
def test_mixed_shapes_with_empty_cells(empty, tmp_path, tokenizer):
    rows = [{"messages": chat("q", "b")}, {"prompt": "r", "completion": "c"}, {"question": "s", "answer": "d"}]
    blank = {name: empty for row in rows for name in row}
    padded = [blank | row for row in rows]
    assert load_rows(tmp_path, padded, tokenizer).fingerprint == load_rows(tmp_path, rows, tokenizer).fingerprint
    prompts = load_prompt_data(DataSection(path=write_rows(tmp_path / "padded.jsonl", padded)), tokenizer).train
    assert [(prompt.fields["prompt"], prompt.label) for prompt in prompts] == [("q", "b"), ("r", "c"), ("s", "d")]
    assert "1 take their label from 'completion' since 'answer' is empty" in prompts.summary()


@pytest.mark.parametrize(
    "row",
    [
        {"question": "q"},
        {"question": "q", "solution": "Long."},
        {"question": "q", "solution": "Long.", "messages": None},
        {"question": "q", "response": "wrong 7"},
        {"question": "q", "output": "wrong 7"},
        {"messages": chat("q", "wrong 7")},
    ],
)
@pytest.mark.parametrize("empty", [None, ""])
def test_an_empty_label_is_not_taken_for_another_shape(row, empty, tmp_path, tokenizer):
    path = write_rows(tmp_path / "rows.jsonl", [row | {"answer": empty}])
    with pytest.raises(UserError, match="line 1: field 'answer' is empty"):
        load_prompt_data(DataSection(path=path), tokenizer)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat("q", "b"), "label": False}, "'label' is false.*Remove these rows"),
        ({"prompt": "q", "completion": "b", "kto_tag": "False"}, "'kto_tag' is false"),
        ({"prompt": "q", "completion": "It is 10.", "label": 0}, "'label' is 0, which in preference data"),
        ({"messages": chat("q", "b"), "kto_tag": 0}, "'kto_tag' is 0"),
        ({"prompt": "q", "chosen": "b", "rejected": "c"}, "data.columns.completion=chosen"),
        ({"messages": chat(*"qbr"), "chosen": "c", "rejected": "d"}, "data.columns.completion=chosen"),
        ({"messages": chat("q", "b"), "images": ["1.jpg"]}, "'images' holds images"),
        ({"messages": [say("user", "q"), say("assistant", "b", loss_weight=0.5)]}, r"loss_weight' is 0.5. Use 1"),
        ({"messages": chat("q", "b"), "chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
    ],
)
def test_refusals(row, message, tmp_path, tokenizer):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1: .*{message}"):
        load_rows(tmp_path, [row], tokenizer)


@pytest.mark.parametrize(
    ("row", "other", "columns"),
    [
        ({"question": "q", "answer": "b"}, {"label": False}, {"prompt": "question", "completion": "answer"}),
        ({"prompt": "q", "output": "b"}, {"image": "python:3.11"}, {"prompt": "prompt", "completion": "output"}),
        ({"messages": chat("q", "b")}, {"label": False}, {"messages": "messages"}),
        ({"text": "A cat."}, {"images": ["a.png"]}, {"text": "text"}),
    ],
)
def test_naming_the_columns_turns_a_refusal_into_a_report(row, other, columns, tmp_path, tokenizer):
    overrides = " ".join(f"data.columns.{role}={name}" for role, name in columns.items())
    with pytest.raises(UserError, match=f"set {overrides}"):
        load_rows(tmp_path, [row | other], tokenizer)
    named = load_rows(tmp_path, [row | other], tokenizer, columns=columns)
    assert named.summary() == f"1 {CLEAN}; unused columns: {next(iter(other))!r}"
    assert named.fingerprint == load_rows(tmp_path, [row], tokenizer).fingerprint


@pytest.mark.parametrize(
    "row",
    [
        {"text": "Dull.", "label": False},
        {"question": "q", "answer": "b", "label": 0},
        {"prompt": "1 - 1?", "completion": "It is 0.", "label": 0},
        {"prompt": "q", "completion": "b", "label": 1},
    ],
)
def test_a_label_that_marks_no_answer_to_avoid_is_reported(row, tmp_path, tokenizer):
    assert load_rows(tmp_path, [row], tokenizer).summary() == f"1 {CLEAN}; unused columns: 'label'"


@pytest.mark.parametrize("loss", [0.37, 2.5, 1e-05])
def test_a_measured_loss_is_no_flag(loss, tmp_path, tokenizer):
    data = load_rows(tmp_path, [{"messages": [say("user", "q"), say("assistant", "b", loss=loss)]}], tokenizer)
    assert supervised_texts(data[0], tokenizer) == ["b<|im_end|>"]
    assert data.summary() == f"1 {CLEAN}; unused message keys: 'loss'"


def test_the_better_answer_of_a_preference_row_can_be_learnt(tmp_path, tokenizer):
    row = {"prompt": "q", "chosen": "b", "rejected": "c", "images": []}
    named = load_rows(tmp_path, [row], tokenizer, columns={"completion": "chosen"})
    assert supervised_texts(named[0], tokenizer) == ["b<|im_end|>"]
    assert named.summary() == f"1 {CLEAN}; unused columns: 'rejected'"
    row = {"messages": chat("q", "b"), "chosen": chat("q", "b"), "rejected": chat("q", "c")}
    assert load_rows(tmp_path, [row], tokenizer).fingerprint == named.fingerprint


def test_the_summary_counts_with_an_example_and_names_once(tmp_path):
    tokenizer = make_tokenizer(trl_template("smollm2"))
    plain = {"messages": [say("user", "q", mood="calm", note=None), say("assistant", "b")], "id": 0, "blank": " "}
    rows = [plain, plain | {"tools": [SCHEMA]}, plain | {"tools": [SCHEMA], "history": "Had measles."}]
    expected = (
        f"3 {CLEAN}, 2 have tool schemas that the template leaves out (first: {{}}, line 2); "
        "unused columns: 'id', 'history'; unused message keys: 'mood'"
    )
    assert load_rows(tmp_path, rows, tokenizer).summary() == expected.format(tmp_path / "rows.jsonl")
    moved = (tmp_path / "rows.jsonl").rename(tmp_path / "moved.jsonl")
    assert load_sft_data(DataSection(path=str(moved)), tokenizer).train.summary() == expected.format(moved)


@pytest.mark.parametrize(
    ("results", "remark"), [([WIND], "cannot tie to their calls"), ([TIDE | {"name": "rain"}, WIND], "name or id")]
)
def test_results_that_fit_no_call_are_reported(results, remark, tmp_path):
    rows = [{"messages": [*chat("q"), *TOGETHER, *results]}]
    assert remark in load_rows(tmp_path, rows, make_tokenizer(trl_template("qwen2_5"))).summary()
