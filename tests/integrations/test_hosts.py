"""The installed Megatron-Bridge, and miles' calls, on two CPU ranks. scripts/check_hosts.py runs the real hosts."""

import pytest

from tests.integrations.results import faults
from tests.launch import launch, rank_results

CHECKS = [
    "exports-gpt_oss-tp2-ep2",
    "exports-qwen3_moe-tp2-etp2",
    "exports-qwen3_moe-dp2-overlap",
    "exports-qwen3-pp2-last_stage_only",
    "resharding-gpt_oss",
    "resharding-qwen3_moe",
    "resharding-qwen3",
    "resharding-experts_only",
    "base_checkpoint",
    "other_adapters",
    "half_precision",
    "the_object",
    "between_engines",
    "miles-gpt_oss-shared_outer",
    "miles-qwen3_moe",
    "miles-experts_only",
    "miles-bfloat16",
    "miles-other_settings",
    "miles-megatron_base",
    "miles-reloadable_groups",
    "miles-settings",
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    env = {"CUDA_VISIBLE_DEVICES": "", "LORA_BRIDGE_MILES_CHECKOUT": ""}
    launch("tests.integrations.ranks", folder, "bridge", "miles", ranks=2, timeout=1200, env=env)
    every_rank = rank_results(folder, ranks=2)
    assert list(every_rank[0]) == CHECKS
    return every_rank


@pytest.mark.parametrize("name", CHECKS)
def test_on_every_rank(results, name):
    assert [faults(each[name]) for each in results] == [[], []]
