"""Over every template that trl ships: a change to one part of a row gives other tokens, or is reported."""

import random
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from lora_bridge.data.coverage import Coverage
from lora_bridge.data.encoder import Encoder
from lora_bridge.data.prompts import PROMPT_ROWS
from lora_bridge.data.report import Unused
from lora_bridge.data.rows import Row
from lora_bridge.data.sft import SFT_ROWS
from lora_bridge.data.template import Template
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection
from tests.data.tiny_tokenizer import tokenizer_for, trl_template

NAMES = sorted(path.stem for path in Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
SECTION = DataSection(path="unused")
# Short texts, and ones that the row or the template has elsewhere, would fool a plain search for them.
TEXTS = ["a", "1", "user", "Same", 'Say "é"\n twice', "x < y & z", " C:\\tmp ", "A longer sentence, unlike the rest."]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(text, name="tide"):
    return {"id": f"{name}00001", "function": {"name": name, "arguments": {"port": text}}}


def schema(description="Tides.", parameter="Where."):
    parameters = {"type": "object", "properties": {"port": {"type": "string", "description": parameter}}}
    return [{"name": "tide", "description": description, "parameters": parameters | {"required": ["port"]}}]


def row(*messages, before=(), **columns):
    return {"messages": [*before, ASK, *messages], **columns}


ASK, ANSWER = say("user", "Same"), say("assistant", "Same")
CALLING, RESULT = say("assistant", "", tool_calls=[call("Same")]), say("tool", "Same")
# For each part, a row with a given text there, and the words of the remark that may report its loss.
PARTS = {
    "system": (lambda t: row(ANSWER, before=[say("system", t)]), "system message"),
    "developer": (lambda t: row(ANSWER, before=[say("developer", t)]), "(system|developer) message"),
    "second system": (lambda t: row(ANSWER, before=[say("system", "S"), say("system", t)]), "system message"),
    "late system": (lambda t: row(ANSWER, say("system", t), ASK, ANSWER), "system message"),
    "question": (lambda t: row(ANSWER, say("user", t), ANSWER), "user message"),
    "earlier answer": (lambda t: row(say("assistant", t), ASK, ANSWER), "answer"),
    "last answer": (lambda t: row(say("assistant", t), label="Other"), "answer"),
    "reasoning": (lambda t: row(ANSWER | {"reasoning": t}), "reasoning|end with an answer"),
    "earlier reasoning": (lambda t: row(ANSWER | {"thinking": t}, ASK, ANSWER), "reasoning"),
    "inline reasoning": (lambda t: row(say("assistant", f"<think>{t}</think>b"), label="L"), "reasoning|end with an"),
    "earlier inline": (lambda t: row(say("assistant", f"<think>\n{t}\n</think>\n\nb"), ASK, ANSWER), "reasoning"),
    "tool description": (lambda t: row(ANSWER, tools=schema(description=t)), "tool schemas"),
    "tool parameter": (lambda t: row(ANSWER, functions=schema(parameter=t)), "tool schemas"),
    "arguments": (lambda t: row(CALLING | {"tool_calls": [call(t)]}, RESULT, ANSWER), "tool arguments"),
    "second call": (
        lambda t: row(CALLING | {"tool_calls": [call("Same"), call(t, "wind")]}, RESULT, RESULT, ANSWER),
        "tool arguments",
    ),
    "text beside a call": (lambda t: row(CALLING | {"content": t}, RESULT, ANSWER), "beside a tool call"),
    "result": (lambda t: row(CALLING, say("tool", {"height": t}), ANSWER), "tool result"),
    "message key": (lambda t: row(ANSWER, ASK | {"name": t}, ANSWER), "keys name"),
    "column": (lambda t: row(ANSWER, source=t), "source"),
    "second system prompt": (lambda t: row(ANSWER, before=[say("system", "S")], system=t), " system$"),
    "history": (lambda t: {"query": "Same", "response": "Same", "history": [[t, "Same"]]}, "user message"),
    "context": (lambda t: {"prompt": "Q", "input": "I", "context": [t, "More"], "output": "Same"}, "user message"),
    "variable": (lambda t: row(ANSWER, chat_template_kwargs={"persona": t}), "variables persona"),
}


class OneRow:
    def __init__(self, values):
        self.values = values

    def rows(self, is_header):
        return [Row("line 1", self.values)]


def silent_losses(name):
    """Returns the parts that a template loses with no report, and the number that it could be tried on."""
    tokenizer = tokenizer_for(trl_template(name))
    # GLM's generation config names these as stop tokens.
    stops = tokenizer.convert_tokens_to_ids(["<|user|>", "<|observation|>"]) if name.startswith("glm") else ()
    template, encoder = Template(SECTION, tokenizer, stops), Encoder(tokenizer)
    rng = random.Random(name)

    def outcome(row_type, values):
        ((_, example, unused),) = row_type.read(OneRow(values), SECTION)
        (rendered,) = row_type.render(template, example)
        remarks = [*rendered.remarks, *(Unused("columns", column) for column in unused)]
        texts = [remark if isinstance(remark, str) else " ".join(remark) for remark in remarks]
        return (next(encoder.encode([rendered]))[0], getattr(example, "label", None)), texts

    lost, tried = [], 0
    for row_type in (SFT_ROWS, PROMPT_ROWS):
        for part, (make, words) in PARTS.items():
            with suppress(UserError):  # A refusal loses nothing.
                outcomes = [outcome(row_type, make(text)) for text in rng.sample(TEXTS, 2)]
                tried += 1
                is_reported = [any(re.search(words, text) for text in texts) for _, texts in outcomes]
                if outcomes[0][0] == outcomes[1][0]:
                    lost += [] if all(is_reported) else [part]
                elif part in ("system", "question", "earlier answer", "arguments", "result"):
                    assert not any(is_reported), f"{part} is kept, and reported as lost"
    return lost, tried


@pytest.mark.parametrize("name", NAMES)
def test_a_changed_part_gives_other_tokens_or_a_report(name):
    lost, tried = silent_losses(name)
    assert lost == []
    assert tried >= len(PARTS) // 2 or name.startswith("llava_next")  # This one takes only lists of content parts.


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("gptoss", "late system"),
        ("smollm2", "tool description"),
        ("llama3_1", "text beside a call"),
        ("deepseek_r1_distill", "inline reasoning"),
        ("qwen3", "earlier reasoning"),
    ],
)
def test_the_property_fails_without_the_general_check(name, part, monkeypatch):
    monkeypatch.setattr(Coverage, "left_out", lambda *_: [])
    assert part in silent_losses(name)[0]
