"""Sizes that no run could have are refused when the recipe is loaded."""

import pytest

from lora_bridge.errors import UserError
from lora_bridge.recipe import load_recipe


@pytest.mark.parametrize(
    ("key", "limit"),
    [
        ("train.steps", 10**10),
        ("train.batch_size", 10**6),
        ("lora.rank", 2**16),
        ("lora.expert_rank", 2**16),
        ("grpo.updates_per_rollout", 10**6),
        ("grpo.mini_batches", 10**6),
        ("rollout.max_new_tokens", 10**7),
        ("rollout.timeout", 10**9),
    ],
)
def test_an_absurd_size_is_refused_with_its_limit(key, limit):
    load_recipe("granite-moe-cpu", [f"{key}={limit}"])
    for value in (limit + 1, "1e15"):
        with pytest.raises(UserError, match=rf"{key} cannot be .* {limit}\b"):
            load_recipe("granite-moe-cpu", [f"{key}={value}"])


def test_the_completions_of_a_step_are_limited():
    with pytest.raises(UserError, match="100,000,000 completions a step, and the limit is 10,000,000"):
        load_recipe("smollm2-grpo-cpu", ["train.batch_size=1e4", "grpo.group_size=1e4"])
