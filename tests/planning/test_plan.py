"""`lora-bridge plan`, as a user runs it."""

import json
import re

import pytest

from lora_bridge.cli import main
from lora_bridge.recipe import shipped_recipes

NUMBERS = {"one": 1, "four": 4, "eight": 8}
GPU_RECIPES = [name for name in shipped_recipes() if not name.endswith("-cpu")]


@pytest.fixture
def plan(capsys):
    def plan(recipe, gpus, gigabytes, *overrides):
        status = main(["plan", "--recipe", recipe, *overrides, f"--gpus={gpus}", f"--gpu-memory={gigabytes}", "--json"])
        result = json.loads(capsys.readouterr().out)
        assert status == (0 if result["fits"] else 1)
        return result

    return plan


@pytest.mark.parametrize("name", GPU_RECIPES)
def test_a_shipped_recipe_fits_the_hardware_that_its_header_names(plan, name):
    count, gigabytes = re.search(r"(one|four|eight) (\d+) GB GPU", shipped_recipes()[name].read_text(), re.I).groups()
    result = plan(name, NUMBERS[count.lower()], gigabytes)
    assert (result["fits"], result["suggestion"]) == (True, []), result
    assert result["host_bytes"] < 32e9


def test_the_headline_recipe_fits_40_gb_with_its_cache(plan):
    sizes = plan("gpt-oss-20b", 1, 40)["gpu_bytes"]
    assert sizes["weights"] + sizes["adapter"] + sizes["cache"] == sizes["total"]
    assert sizes["total"] == pytest.approx(35.1e9, rel=0.05)  # as tests/sampling/test_budget.py counts it


@pytest.mark.parametrize(
    ("recipe", "gpus", "gigabytes", "overrides", "expected"),
    [
        ("gpt-oss-20b", 1, 30, [], "rollout.batch_size"),
        ("qwen3-30b-a3b-sft", 1, 32, [], "model.quantize"),
        ("qwen3-30b-a3b-sft", 8, 24, [], "parallel.ep"),
        ("gpt-oss-120b", 64, 80, ["train.micro_batch_size=4", "rollout.max_new_tokens=131072"], "micro_batch_size"),
    ],
)
def test_the_suggestion_fits(plan, recipe, gpus, gigabytes, overrides, expected):
    result = plan(recipe, gpus, gigabytes, *overrides)
    assert not result["fits"]
    assert expected in " ".join(result["suggestion"])
    assert plan(recipe, gpus, gigabytes, *overrides, *result["suggestion"])["fits"]


def test_a_hopeless_case_says_so_and_a_wrong_layout_is_a_mistake(capsys):
    assert main(["plan", "--recipe", "gpt-oss-20b-sft", "--gpu-memory", "8"]) == 1
    assert "No setting makes it fit" in capsys.readouterr().out
    assert main(["plan", "--recipe", "gpt-oss-120b", "--gpus", "3"]) == 2
    assert "cannot work" in capsys.readouterr().err
