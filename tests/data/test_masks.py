"""Which tokens are supervised, on real chat templates."""

import random

import pytest

from lora_bridge.data.sft import load_sft_data
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection
from tests.data.tiny_tokenizer import (
    SPECIAL,
    chat,
    load_rows,
    make_tokenizer,
    supervised_texts,
    trl_template,
    write_rows,
)

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}},
    }
]
AGENT = [
    {"role": "system", "content": "Be brief."},
    *chat("Hi", "Hello", "Sum?"),
    {"role": "assistant", "content": "", "thinking": "Use it.", "reasoning_content": "Use it.", "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "Two", "thinking": "Done.", "reasoning_content": "Done."},
]
QWEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
HARMONY_CALL = ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>'
EXPECTED = {
    "qwen2_5": ["Hello<|im_end|>", QWEN_CALL, "Two<|im_end|>"],
    "qwen3": [
        "Hello<|im_end|>",
        f"<think>\nUse it.\n</think>\n\n{QWEN_CALL}",
        "<think>\nDone.\n</think>\n\nTwo<|im_end|>",
    ],
    "gptoss": [
        "<|channel|>final<|message|>Hello<|end|>",
        HARMONY_CALL,
        "<|channel|>analysis<|message|>Done.<|end|><|start|>assistant<|channel|>final<|message|>Two<|return|>",
    ],
}


def real(name):
    return make_tokenizer(trl_template(name), eos="<|return|>" if name == "gptoss" else "<|im_end|>")


@pytest.mark.parametrize("name", EXPECTED)
def test_tools_and_reasoning(name, tmp_path):
    tokenizer = real(name)
    sample = load_rows(tmp_path, [{"messages": AGENT, "tools": TOOLS}], tokenizer)[0]
    assert supervised_texts(sample, tokenizer) == EXPECTED[name]
    dated = tokenizer.chat_template.replace('strftime_now("%Y-%m-%d")', '"2026-01-01"')
    whole = tokenizer.apply_chat_template(AGENT, tools=TOOLS, chat_template=dated, return_dict=True)["input_ids"]
    assert sample.token_ids.tolist() == whole


def test_harmony_keeps_the_analysis_of_an_open_call(tmp_path):
    tokenizer = real("gptoss")
    sample = load_rows(tmp_path, [{"messages": AGENT[3:6]}], tokenizer)[0]
    expected = f"<|channel|>analysis<|message|>Use it.<|end|><|start|>assistant{HARMONY_CALL}"
    assert supervised_texts(sample, tokenizer) == [expected]


@pytest.mark.parametrize(
    ("name", "args", "last"),
    [
        ("qwen3", {"enable_thinking": False}, "b<|im_end|>"),
        ("qwen3_thinking_2507", {}, "\n\n</think>\n\nb<|im_end|>"),
    ],
)
def test_what_the_generation_prompt_supplies_is_not_supervised(name, args, last, tmp_path):
    tokenizer = real(name)
    sample = load_rows(tmp_path, [{"messages": chat("q", "c", "r", "b")}], tokenizer, template_args=args)[0]
    first, second = supervised_texts(sample, tokenizer)
    assert first == "c<|im_end|>"
    assert second == last  # The two newlines in an empty <think> are one token.


@pytest.mark.parametrize("name", EXPECTED)
def test_text_that_spells_special_tokens_moves_nothing(name, tmp_path):
    tokenizer = real(name)
    rng = random.Random(0)
    pieces = [*SPECIAL, "<|im_start|>assistant\n", "<|start|>assistant", "<|", "|>", "é😀", " ", "\ufdd0", "\ufdd1"]
    conversations = [
        ["x" + "".join(rng.choices(pieces, k=rng.randrange(6))) for _ in range(rng.choice((2, 4)))] for _ in range(60)
    ]
    data = load_rows(tmp_path, [{"messages": chat(*texts)} for texts in conversations], tokenizer)
    benign = {n: load_rows(tmp_path, [{"messages": chat(*"§" * n)}], tokenizer)[0] for n in (2, 4)}
    special = set(tokenizer.convert_tokens_to_ids(SPECIAL))
    assert len(data) == 60
    assert "spell a special token" in data.summary()
    for sample, texts in zip(data, conversations, strict=True):
        plain = benign[len(texts)]
        assert [t for t in sample.token_ids if t in special] == [t for t in plain.token_ids if t in special]
        assert tokenizer.decode(sample.token_ids) == tokenizer.decode(plain.token_ids).replace("§", "{}").format(*texts)
        turns = zip(supervised_texts(plain, tokenizer), texts[1::2], strict=True)
        assert supervised_texts(sample, tokenizer) == [turn.replace("§", text) for turn, text in turns]


def test_template_without_special_tokens(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer = make_tokenizer(template)
    sample = load_rows(tmp_path, [{"messages": chat("assistant: no", "a\nuser: b", "c", "d")}], tokenizer)[0]
    assert supervised_texts(sample, tokenizer) == [" a\nuser: b", "d\n<|im_end|>"]


def test_turn_without_a_header(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}({{ m.content }}){% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    tokenizer = make_tokenizer(template, eos="</s>")
    messages = [*chat("q", "b"), {"role": "tool", "content": "r"}, {"role": "assistant", "content": "c"}]
    data = load_rows(tmp_path, [{"messages": messages}, {"messages": chat("q", "b", "r", "c")}], tokenizer)
    assert [supervised_texts(sample, tokenizer) for sample in data] == [["b</s>", "c</s>"]] * 2


def test_base_model_whose_eos_does_not_end_a_turn(tmp_path):
    tokenizer = make_tokenizer(eos="</s>")
    sample = load_rows(tmp_path, [{"messages": chat("q", "b", "r", "c")}], tokenizer)[0]
    assert supervised_texts(sample, tokenizer) == ["b<|im_end|>", "c<|im_end|>"]


def test_turns_that_end_with_the_next_role(tmp_path):
    """GLM's template does this, and only the generation config says that <|observation|> stops the model."""
    tokenizer = make_tokenizer(trl_template("glm4moe"), eos="</s>")
    tokenizer.add_tokens(["<|user|>", "<|assistant|>", "<|observation|>"], special_tokens=True)
    section = DataSection(path=write_rows(tmp_path / "rows.jsonl", [{"messages": AGENT[3:]}]))
    with pytest.raises(UserError, match="cannot tell where the 2 assistant turns"):
        load_sft_data(section, tokenizer)
    data = load_sft_data(section, tokenizer, stop_token_ids=tokenizer.encode("<|observation|>")).train
    call, answer = supervised_texts(data[0], tokenizer)
    assert call.endswith("</tool_call><|observation|>")
    assert answer == "\n<think>Done.</think>\nTwo</s>"  # <|user|> would not stop this model.

    rows = [{"messages": AGENT[3:5]}, {"messages": chat("q", "b")}]
    section = DataSection(path=write_rows(tmp_path / "rows.jsonl", rows))
    data = load_sft_data(section, tokenizer, stop_token_ids=tokenizer.encode("<|observation|><|user|>")).train
    assert supervised_texts(data[0], tokenizer)[0].endswith("</tool_call><|observation|>")
    assert supervised_texts(data[1], tokenizer) == ["\n<think></think>\nb<|user|>"]


def test_context_turns_are_not_supervised(tmp_path, tokenizer):
    weighted = chat("q", "b", "r", "c")
    weighted[1]["weight"] = 0
    rows = [{"prompt": chat("q", "b", "r"), "completion": [{"role": "assistant", "content": "c"}]}]
    data = load_rows(tmp_path, [*rows, {"messages": weighted}], tokenizer)
    assert [supervised_texts(sample, tokenizer) for sample in data] == [["c<|im_end|>"]] * 2


def test_no_template_and_plain_text(tmp_path):
    tokenizer = make_tokenizer(None, eos="</s>", adds_bos=True)
    data = load_rows(tmp_path, [{"question": "q", "answer": "b"}, {"text": "one </s>"}], tokenizer)
    assert [tokenizer.decode(sample.token_ids) for sample in data] == ["<s>q\nb</s>", "<s>one </s></s>"]
    assert [supervised_texts(sample, tokenizer) for sample in data] == [["b</s>"], ["one </s></s>"]]
    assert data[1].token_ids.tolist().count(tokenizer.eos_token_id) == 1
    with pytest.raises(UserError, match="line 1: this conversation needs a chat template"):
        load_rows(tmp_path, [{"messages": chat(*"abcd")}], tokenizer)


def test_what_a_template_drops_is_reported(tmp_path, tokenizer):
    with pytest.raises(UserError, match=r"line 1: field 'tool_calls'.*leaves out"):
        load_rows(tmp_path, [{"messages": AGENT}], tokenizer)
    assert "1 have reasoning" in load_rows(tmp_path, [{"messages": [AGENT[3], AGENT[6]]}], tokenizer).summary()


def test_the_date_is_fixed(tmp_path):
    tokenizer = real("gptoss")
    rows = [{"messages": chat("q", "b")}]
    assert "date: 2026-01-01" in tokenizer.decode(load_rows(tmp_path, rows, tokenizer)[0].token_ids)
    later = load_rows(tmp_path, rows, tokenizer, template_args={"today": "2031-02-03"})
    assert "date: 2031-02-03" in tokenizer.decode(later[0].token_ids)


def test_template_file_and_system_prompt(tmp_path, tokenizer):
    path = tmp_path / "own.jinja"
    path.write_bytes(("{{ greeting }}" + tokenizer.chat_template).replace("\n", "\r\n").encode("utf-8-sig"))
    rows = [{"messages": chat("q", "b")}, {"messages": AGENT[:3]}]
    data = load_rows(
        tmp_path, rows, tokenizer, chat_template=str(path), template_args={"greeting": "Hey"}, system_prompt="Sys"
    )
    starts = [tokenizer.decode(sample.token_ids).partition("<|im_end|>")[0] for sample in data]
    assert starts == ["Hey<|im_start|>system\nSys", "Hey<|im_start|>system\nBe brief."]
