"""What is said before training about targets that a server cannot adapt."""

import pytest

from lora_bridge import UserError
from lora_bridge.planning.engine_choice import choose_engine
from lora_bridge.recipe.loading import load_recipe
from lora_bridge.recipe.workload import Workload
from tests.tiny_models import tiny_config


@pytest.fixture
def plan(tmp_path):
    tiny_config("qwen3_5_moe").save_pretrained(tmp_path)

    def plan(backend, *overrides):
        recipe = load_recipe("qwen3.5-35b-a3b-sft", [f"model.path={tmp_path}", "engine=transformers", *overrides])
        choose_engine(recipe, rehearse=True, workload_of=lambda recipe: Workload(rollout_backend=backend))

    return plan


@pytest.mark.parametrize("backend", ["vllm", "sglang", None])
def test_the_shipped_recipes_targets_can_be_served(backend, plan, capsys):
    plan(backend)
    assert "cannot adapt" not in "".join(capsys.readouterr())


def test_targets_that_the_rollout_server_cannot_adapt_are_refused(plan):
    with pytest.raises(UserError, match=r"SGLang cannot adapt linear_attn.in_proj_b, linear_attn.in_proj_a: .*exclude"):
        plan("sglang", "lora.exclude=[]")
    plan("sglang", "lora.exclude=[linear_attn.in_proj_b, linear_attn.in_proj_a]")
    with pytest.raises(UserError, match="vLLM serves ranks up to 512, not 600"):
        plan("vllm", "lora.rank=600")


def test_without_a_server_it_is_one_line(plan, capsys):
    plan("local", "lora.exclude=[]")
    (line,) = [line for line in "".join(capsys.readouterr()).splitlines() if "cannot adapt" in line]
    assert "SGLang" in line
    assert "vLLM" not in line
