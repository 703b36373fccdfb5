"""Real megatron-core and TE against one process: on NCCL given a GPU for each rank, else on the CPU runtime."""

import json
from collections import defaultdict
from functools import cache
from itertools import repeat

import pytest
import torch

from tests.engines.megatron.layouts import HAS_BRIDGE, LAYOUTS, MINDSPEED_LAYOUTS, REMOVALS
from tests.launch import launch


def has_gpus(ranks):
    return torch.cuda.device_count() >= ranks


def run_checks(folder, ranks, launch=launch):
    """Each check's result on every rank, or the failure of the launch that it ended."""
    env, outcomes = {"NVIDIA_TF32_OVERRIDE": "0"} if has_gpus(ranks) else {"CUDA_VISIBLE_DEVICES": ""}, {}
    while True:
        failure = None
        try:
            launch("tests.engines.megatron.ranks", folder, ranks=ranks, timeout=1200, env=env)
        except AssertionError as error:
            failure = error
        for check in folder.iterdir():
            files = [check / f"{rank}.json" for rank in range(ranks)]
            is_done = all(file.exists() for file in files)
            outcomes.setdefault(check.name, [json.loads(file.read_text()) for file in files] if is_done else failure)
        if failure is None:
            return outcomes
        if failure not in outcomes.values():  # it came outside any check, and would come again
            return defaultdict(repeat(failure).__next__)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """A check's result on each rank. Imports dominate, so all checks with the same number of ranks share a launch."""
    run = cache(lambda ranks: run_checks(tmp_path_factory.mktemp("ranks"), ranks))

    def of(name, ranks=2):
        if isinstance(outcome := run(ranks)[name], AssertionError):
            raise outcome
        return outcome

    return of


def test_a_check_that_ends_its_launch_fails_alone(tmp_path):
    def launch(*_, **__):
        for name in ("before", "broken", "after"):
            if not (tmp_path / name).exists():
                (tmp_path / name).mkdir()
                assert name != "broken"
                (tmp_path / name / "0.json").write_text("1")

    outcomes = run_checks(tmp_path, 1, launch)
    assert isinstance(outcomes.pop("broken"), AssertionError)
    assert outcomes == {"before": [1], "after": [1]}


def assert_equals_one_process(every_rank):
    for result in every_rank:
        assert result["errors"]["start"] == 0
        assert all(error < 1e-4 for error in result["errors"].values()), result["errors"]
        assert result["unequal_replicas"] == 0
        assert result["changed_base"] == []


@pytest.mark.parametrize("name", LAYOUTS)
def test_three_steps_equal_one_process(results, name):
    if has_gpus(LAYOUTS[name].ranks) and not LAYOUTS[name].runs_on_gpus:
        pytest.skip("TE has no fp32 attention under context parallelism. Hide the GPUs to run this on the CPU runtime.")
    assert_equals_one_process(results(name, LAYOUTS[name].ranks))


@pytest.mark.parametrize("name", REMOVALS)
def test_the_comparison_notices_a_missing_reduction(results, name):
    assert max(results(name)[0]["errors"].values()) > 1e-2


@pytest.mark.parametrize("name", MINDSPEED_LAYOUTS)
def test_layers_with_mindspeeds_attributes_equal_one_process(results, name):
    assert_equals_one_process(results(name))


def test_repr_gives_local_sizes_bias_and_tp_size(results):
    dense, moe = results("mindspeed-tp2")[0]["repr"], results("mindspeed-tp2-ep2")[0]["repr"]
    assert "LayerNormColumnLinear(in_features=32, out_features=64, bias=True, tp_size=2, adapter=" in dense
    assert "RowParallelLinear(in_features=32, out_features=32, bias=False, tp_size=2, adapter=" in dense
    assert "GroupedLinear(in_features=32, out_features=40, bias=False, tp_size=1, adapter=" in moe
    bare = results("bare_layers")[0]
    assert "bias=True, tp_size=1" in bare["duplicated"]["repr"]
    assert "bias=False, tp_size=1" in bare["duplicated-mindspeed"]["repr"]
    assert "bias=True, tp_size=1" in bare["Linear"]["repr"]


def test_bare_layers_equal_the_merged_weight(results):
    for layers in results("bare_layers"):
        assert len(layers) == 8
        for name, result in layers.items():
            assert result["error"] < 1e-5, name
            assert result["same_form"], name


def test_dropout_masks_agree_on_replicated_inputs_and_under_recompute(results):
    for result in results("dropout")[0].values():
        assert result["shared_masks_agree"]
        assert result["own_masks_differ"]
        assert result["dropped"] == pytest.approx(0.3, abs=0.02)
        assert result["recompute_error"] < 1e-5
        assert result["unequal_replicas"] == 0


def test_a_saved_adapter_is_the_same_in_peft_and_at_other_layouts(results):
    for errors in results("save_and_load"):
        assert len(errors) == 3
        assert max(errors.values()) < 1e-5, errors


def test_gathering_takes_one_message_a_rank_whatever_the_number_of_experts(results):
    assert results("collectives_of_a_gather")[0] == {"4": [2, 4], "32": [2, 32]}


def test_a_bfloat16_base_trains_fp32_factors(results):
    result = results("bfloat16")[0]
    ours, in_fp32 = result["losses"]
    assert result["dtypes"] == ["torch.float32"]
    assert result["unequal_replicas"] == 0
    assert ours[2] < ours[1] < ours[0]
    assert ours == pytest.approx(in_fp32, rel=0.02)


def test_settings_that_bypass_the_adapters_are_refused(results):
    (refusals,) = results("bypassing_settings", 1)
    assert len(refusals) == 3
    assert all(f"the setting {setting} is not supported" in text for setting, text in refusals.items()), refusals


def test_gpt_osss_activation_alone_does_not_give_its_names_and_rows(results):
    assert results("gpt_osss_activation", 1) == [{"same_layouts": True}]


needs_bridge = pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge and its megatron-core")


@needs_bridge
def test_another_model_class_gets_the_same_adapter(results):
    assert_equals_one_process(results("hybrid_model", 1))


@needs_bridge
def test_provider_settings_reach_the_model_or_are_refused(results):
    (result,) = results("provider_settings", 1)
    assert result["none"][2] == 0
    assert result["set"] == ["fp64", "auto", 0.5]
    assert "Did you mean 'moe_router_dtype'" in result["unknown"]
    assert "follows from the recipe's own keys" in result["ours"]
    assert "Megatron refuses these settings" in result["impossible"]
