"""Tools and environments in their workers: schemas, arguments, and every way to fail."""

import asyncio
from contextlib import closing
from dataclasses import dataclass
from enum import Enum
from typing import Literal

import pytest
from transformers.utils import get_json_schema

from lora_bridge.errors import UserError
from lora_bridge.rollouts.environment import Environment
from lora_bridge.rollouts.tool_calls import ToolCall
from lora_bridge.rollouts.tool_schemas import schema_of
from lora_bridge.rollouts.tools import Toolbox
from lora_bridge.workers.background import in_background
from lora_bridge.workers.process import WorkerError
from tests.data.tiny_tokenizer import tokenizer_for, trl_template

TOOLS = '''
from __future__ import annotations
import os
from json import dumps

def repeat(text: str, times: int) -> str:
    """Repeats a text.

    Args:
        text: What to repeat,
            on two lines.
        times: How often.
    """
    return text * times

async def total(numbers: list[float], scale: float = 1):
    return {"sum": scale * sum(numbers)}

def act(how: str):
    return {"raise": lambda: {}["x"], "hang": lambda: 9**9**9, "die": lambda: os._exit(3)}[how]()

def _private(): ...
'''
ENVIRONMENT = """
import os, random, threading, time

everyone = threading.Barrier(3)

class Counter:
    def __init__(self, fields):
        self.total = fields["start"]
    def step(self, response):
        if response == "meet":
            everyone.wait()
        if response == "sleep":
            time.sleep(1000)
        if response == "next":
            next(iter([]))
        if response == "die":
            os._exit(3)
        self.total += 1
        return {"random": str(random.random()), "number": 5}.get(response, str(self.total))
    async def reward(self):
        return {"score": self.total, "pid": os.getpid()}

class Silent:
    def step(self, response): ...
"""


def together(*coroutines):
    async def results():
        return await asyncio.gather(*coroutines, return_exceptions=True)

    return in_background(results()).result()


@pytest.fixture(scope="module")
def toolbox(tmp_path_factory):
    path = tmp_path_factory.mktemp("tools") / "tools.py"
    path.write_text(TOOLS)
    with closing(Toolbox(str(path), timeout_seconds=2, concurrency=4)) as toolbox:
        yield toolbox


def test_public_functions_get_the_schema_that_transformers_gives(toolbox):
    assert [tool["function"]["name"] for tool in toolbox.schemas] == ["repeat", "total", "act"]
    namespace = {}
    exec(TOOLS, namespace)
    expected = get_json_schema(namespace["repeat"])
    del expected["function"]["return"]
    assert toolbox.schemas[0] == expected


class Unit(Enum):
    CELSIUS = "celsius"
    KELVIN = "kelvin"


@dataclass
class Place:
    title: str
    within: "Place | None" = None


def test_gpt_oss_is_shown_the_types_of_enums_dataclasses_and_optional_parameters():
    def weather(place: Place, unit: Unit = Unit.CELSIUS, note: str | None = None, days: Literal[1, 7] = 1): ...

    messages = [{"role": "user", "content": "Q"}]
    tools = [schema_of("weather", weather)]
    text = tokenizer_for(trl_template("gptoss")).apply_chat_template(messages, tools=tools, tokenize=False)
    shown = "".join(text.split())
    for part in ("title:string", "within?:object", 'unit?:"celsius"|"kelvin"', "note?:string|null", "days?:number"):
        assert part in shown


def test_results_and_failures_come_back_as_text(toolbox):
    cases = [
        (ToolCall("repeat", {"text": 7, "times": "2"}), "77"),
        (ToolCall("repeat", {"text": "[1]", "times": "2"}, is_text=True), "[1][1]"),
        (ToolCall("total", {"numbers": "[1, 2.5]"}, is_text=True), '{"sum": 3.5}'),
        (ToolCall("repeat", {"text": "a", "time": 2}), "Error: wrong arguments for repeat. times: Missing required"),
        (ToolCall("dumps"), "Error: there is no tool 'dumps'. The tools are: repeat, total, act"),
        (ToolCall("act", error="bad JSON"), "Error: bad JSON"),
        (ToolCall("act", {"how": "raise"}), "Error: KeyError: 'x'"),
        (ToolCall("act", {"how": "hang"}), "Error: act: gave no result within 2 s"),
        (ToolCall("act", {"how": "die"}), "Error: act: its process died"),
        (ToolCall("total", {"numbers": [1]}), '{"sum": 1.0}'),
    ]
    for (_, start), result in zip(cases, together(*(toolbox.call(call) for call, _ in cases)), strict=True):
        assert result.text.startswith(start), result
        assert result.has_failed == start.startswith("Error")


@pytest.mark.parametrize(
    ("source", "message"),
    [("def f(x): ...", "'x' of f must be a named one with a type"), ("from json import dumps", "no public function")],
)
def test_unusable_tools_are_refused(tmp_path, source, message):
    (tmp_path / "tools.py").write_text(source)
    with pytest.raises(UserError, match=message):
        Toolbox(str(tmp_path / "tools.py"), 10, 1)


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "game.py").write_text(ENVIRONMENT)
    with closing(Environment(f"{tmp_path}/game.py:Counter", timeout_seconds=2, concurrency=8)) as environment:
        yield environment


def test_instances_run_side_by_side_and_keep_their_own_state(environment):
    instances = [environment.new_instance({"start": start}) for start in (0, 10, 20)]
    assert together(*(instance.step("meet") for instance in instances)) == ["1", "11", "21"]
    slow, wrong, fine = together(*map(lambda each, text: each.step(text), instances, ("sleep", "number", "go")))
    assert ("within 2 s" in str(slow), "step returned 5" in str(wrong), fine) == (True, True, "22")
    assert together(instances[2].reward())[0]["score"] == 22


def test_an_exhausted_iterator_is_reported_at_its_line(environment):
    (error,) = together(environment.new_instance({"start": 0}).step("next"))
    assert "StopIteration" in str(error)
    assert "game.py, line" in str(error)


def test_an_episode_that_ends_the_process_fails_alone_unless_another_cannot_be_replayed(environment):
    instances = [environment.new_instance({"start": 0}) for _ in range(3)]
    together(*map(lambda each, text: each.step(text), instances, ("go", "go", "random")))
    died, replayed, differs = together(*map(lambda each, text: each.step(text), instances, ("die", "go", "go")))
    assert isinstance(died, WorkerError)
    assert replayed == "2"
    # Its step may have ended before the process did. Then its reward is the first call to find the instance gone.
    differs = differs if isinstance(differs, WorkerError) else together(instances[2].reward())[0]
    assert "answered differently" in str(differs)


def test_a_class_without_the_methods_is_refused(environment, tmp_path):
    with pytest.raises(UserError, match="no method reward"):
        Environment(f"{tmp_path}/game.py:Silent", 10, 1)
