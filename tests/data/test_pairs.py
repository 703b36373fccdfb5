"""Preference rows, in each shape that people have them, become the same pairs, and nothing goes unreported."""

import json

import pytest

from lora_bridge.data.mixture import load_data
from lora_bridge.data.pairs import PAIR_ROWS
from lora_bridge.data.preview import pieces_of
from lora_bridge.data.sft import SFT_ROWS
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection
from lora_bridge.rehearsal.miniature import byte_tokenizer

TOKENIZER = byte_tokenizer()
SYSTEM = {"role": "system", "content": "Be kind."}
ASK, OTHER_ASK = ({"role": "user", "content": text} for text in ("Sky?", "Sea?"))
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("Blue.", "Bland."))
TEXTS = {"chosen": "Blue.", "rejected": "Bland."}
WHOLE = {"chosen": [SYSTEM, ASK, GOOD], "rejected": [SYSTEM, ASK, BAD]}
SHAREGPT = [{"from": "system", "value": "Be kind."}, {"from": "human", "value": "Sky?"}]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("LORA_BRIDGE_CACHE", str(tmp_path / "cache"))

    def load(*rows, row_type=PAIR_ROWS, **settings):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return load_data(row_type, DataSection(path=str(tmp_path / "rows.jsonl"), **settings), TOKENIZER).train

    return load


def marked(pair):
    return ["".join(f"[{text}]" if learnt else text for text, learnt in pieces_of(side, TOKENIZER)) for side in pair]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": [SYSTEM, ASK], "chosen": [GOOD], "rejected": [BAD]}, {}),
        (WHOLE, {}),
        ({"prompt": "Sky?", "messages": WHOLE["chosen"], **WHOLE}, {}),
        ({"prompt": [SYSTEM, ASK], **WHOLE}, {}),
        ({"prompt": [SYSTEM], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, {}),
        ({"system": "Be kind.", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, {}),
        ({"system": "Be kind.", "question": "Sky?", **TEXTS}, {}),
        ({"conversations": SHAREGPT} | {key: {"from": "gpt", "value": text} for key, text in TEXTS.items()}, {}),
        ({"messages": WHOLE["chosen"], **TEXTS}, {}),
        ({"messages": WHOLE["chosen"], "rejected_response": "Bland."}, {"chosen": "messages"}),
        ({"Q": [SYSTEM, ASK], "Yes": "Blue.", "No": "Bland."}, {"prompt": "Q", "chosen": "Yes", "rejected": "No"}),
        ({key: json.dumps(side) for key, side in WHOLE.items()}, {}),
    ],
)
def test_every_shape_gives_the_same_pair(load, row, columns):
    rows = load(row, columns=columns)
    prompt = TOKENIZER.apply_chat_template([SYSTEM, ASK], add_generation_prompt=True, tokenize=False)
    assert [text.rstrip() for text in marked(rows[0])] == [f"{prompt}[{text}<|im_end|>]" for text in TEXTS.values()]
    assert rows.summary() == "1 rows kept, 0 too long, 0 with identical answers"


def test_only_answers_after_the_shared_turns_are_supervised(load):
    (pair,) = load({"chosen": [ASK, BAD, OTHER_ASK, GOOD, ASK, GOOD], "rejected": [ASK, BAD, OTHER_ASK, BAD]})
    learnt = [[text for text, is_learnt in pieces_of(side, TOKENIZER) if is_learnt] for side in pair]
    assert learnt == [["Blue.<|im_end|>"] * 2, ["Bland.<|im_end|>"]]


def test_a_message_is_shared_whatever_its_id(load):
    rows = load({"chosen": [ASK | {"id": 1}, GOOD], "rejected": [ASK | {"id": 2}, BAD]})
    assert rows.summary().endswith("0 with identical answers; unused message keys: 'id'")


def test_plain_texts_share_their_start_as_the_prompt(load):
    rows = load({"chosen": "It is blue.", "rejected": "It is green."})
    assert marked(rows[0]) == ["It is [blue.<|im_end|>]", "It is [green.<|im_end|>]"]
    assert "1 have no prompt column and are read as plain text" in rows.summary()


def test_all_that_is_left_out_is_reported(load):
    rows = load(
        {"prompt": "Another question", "score": 3, **WHOLE},
        {"prompt": "Sky?", "chosen": "Same", "rejected": "Same"},
        {"prompt": "Sky?", "chosen": "Blue.", "rejected": " "},
        {"prompt": "Sky?", "chosen": [GOOD], "rejected": [BAD | {"mood": "sour"}]},
    )
    assert rows.summary() == (
        "2 rows kept, 0 too long, 1 with identical answers, 1 with an empty answer; "
        "unused columns: 'prompt', 'score'; unused message keys: 'mood'"
    )


def test_the_limit_is_on_each_side(load):
    short = {"prompt": "Sky?", **TEXTS}
    limit = len(load(short)[0].rejected)
    rows = [short, short | {"rejected": "Bland" * 9}, {"prompt": "Sky?", "chosen": "a" * 50, "rejected": "a" * 51}]
    assert load(*rows, max_length=limit).summary().startswith("1 rows kept, 2 too long")
    cut = load(*rows, max_length=limit, too_long="truncate")
    assert cut.summary() == "2 rows kept, 1 too long, 0 with identical answers, 1 cut to data.max_length"
    assert list(map(len, cut[1])) == [limit - 1, limit]
    with pytest.raises(UserError, match="line 2: the row has"):
        load(*rows, max_length=limit, too_long="error")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Sky?", "chosen": "Blue."}, "no field holds the rejected answer.*data.columns"),
        ({"prompt": "Sky?", "chosen": "Blue.", "rejected": None}, "'rejected' is missing"),
        ({"prompt": None, **TEXTS}, "'prompt' is empty"),
        ({"chosen": "Yes", "rejected": "No"}, "no field holds the prompt"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "no field holds the prompt"),
        ({"chosen": [ASK, GOOD], "rejected": [OTHER_ASK, BAD]}, "do not answer the same prompt"),
        ({"chosen": [ASK, GOOD], "rejected": [ASK]}, "'rejected' has no answer"),
        ({"images": ["a.png"], **WHOLE}, "images.*data.columns.chosen=chosen"),
    ],
)
def test_a_bad_row_is_refused(load, row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        load(row)


def test_sft_points_to_dpo(load):
    with pytest.raises(UserError, match="set task=dpo"):
        load({"prompt": "Sky?", **TEXTS}, row_type=SFT_ROWS)
