"""Real megatron-core and TE against one process: on NCCL given a GPU for each rank, else on the CPU runtime."""

import pytest
import torch

from tests.engines.megatron.layouts import LAYOUTS, MINDSPEED_LAYOUTS, REMOVALS
from tests.support.ranks import HAS_BRIDGE, MEGATRON, Ranks

# A layer's repr gives its local sizes, whether it has a bias, and its tensor-parallel size.
MINDSPEED_REPRS = {
    "mindspeed-tp2": [
        "LayerNormColumnLinear(in_features=32, out_features=64, bias=True, tp_size=2, adapter=",
        "RowParallelLinear(in_features=32, out_features=32, bias=False, tp_size=2, adapter=",
    ],
    "mindspeed-tp2-ep2": ["GroupedLinear(in_features=32, out_features=40, bias=False, tp_size=1, adapter="],
    "mindspeed-tp2-etp2": [],
}


def has_gpus(ranks):
    return torch.cuda.device_count() >= ranks


def run(function, *args, ranks=2):
    """Calls "module:function" of this folder, and returns each rank's result."""
    if has_gpus(ranks):
        processes = Ranks(ranks, gpus=True, env={"NVIDIA_TF32_OVERRIDE": "0"})
    else:
        processes = Ranks(ranks, prepare=MEGATRON)
    return processes.run(f"tests.engines.megatron.{function}", *args)


def assert_equals_one_process(every_rank):
    for result in every_rank:
        assert result["errors"]["start"] == 0
        assert all(error < 1e-4 for error in result["errors"].values()), result["errors"]
        assert result["unequal_replicas"] == 0
        assert result["changed_base"] == []


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if LAYOUTS[name].ranks > 2 else name for name in LAYOUTS]
)
def test_three_steps_equal_one_process(name):
    layout = LAYOUTS[name]
    if has_gpus(layout.ranks) and not layout.runs_on_gpus:
        pytest.skip("TE has no fp32 attention under context parallelism. Hide the GPUs to run this on the CPU runtime.")
    assert_equals_one_process(run("training:compare_with_one_process", layout, ranks=layout.ranks))


@pytest.mark.slow
@pytest.mark.parametrize("name", REMOVALS)
def test_the_comparison_notices_a_missing_reduction(name):
    result, _ = run("checks:with_one_reduction_removed", *REMOVALS[name])
    assert max(result["errors"].values()) > 1e-2


@pytest.mark.parametrize("name", MINDSPEED_LAYOUTS)
def test_layers_with_mindspeeds_attributes_equal_one_process_and_describe_themselves(name):
    every_rank = run("checks:on_mindspeed", MINDSPEED_LAYOUTS[name])
    assert_equals_one_process(every_rank)
    for description in MINDSPEED_REPRS[name]:
        assert description in every_rank[0]["repr"]


def test_bare_layers_equal_the_merged_weight_and_describe_themselves():
    for layers in run("bare_layers:compare_bare_layers"):
        assert len(layers) == 8
        for name, result in layers.items():
            assert result["error"] < 1e-5, name
            assert result["same_form"], name
        assert "bias=True, tp_size=1" in layers["duplicated"]["repr"]
        assert "bias=False, tp_size=1" in layers["duplicated-mindspeed"]["repr"]
        assert "bias=True, tp_size=1" in layers["Linear"]["repr"]


def test_dropout_masks_agree_on_replicated_inputs_and_under_recompute():
    for result in run("checks:dropout")[0].values():
        assert result["shared_masks_agree"]
        assert result["own_masks_differ"]
        assert result["dropped"] == pytest.approx(0.3, abs=0.02)
        assert result["recompute_error"] < 1e-5
        assert result["unequal_replicas"] == 0


def test_a_saved_adapter_is_the_same_in_peft_and_at_other_layouts():
    for errors in run("checks:save_and_load"):
        assert len(errors) == 3
        assert max(errors.values()) < 1e-5, errors


def test_gathering_takes_one_message_a_rank_whatever_the_number_of_experts():
    assert run("checks:collectives_of_a_gather")[0] == {4: (2, 4), 32: (2, 32)}


def test_a_bfloat16_base_trains_fp32_factors():
    result = run("checks:bfloat16")[0]
    ours, in_fp32 = result["losses"]
    assert result["dtypes"] == ["torch.float32"]
    assert result["unequal_replicas"] == 0
    assert ours[2] < ours[1] < ours[0]
    assert ours == pytest.approx(in_fp32, rel=0.02)


def test_settings_that_bypass_the_adapters_are_refused():
    (refusals,) = run("checks:bypassing_settings", ranks=1)
    assert len(refusals) == 3
    assert all(f"the setting {setting} is not supported" in text for setting, text in refusals.items()), refusals


def test_the_activation_of_gpt_oss_alone_does_not_give_its_names_and_rows():
    assert run("checks:with_the_activation_of_gpt_oss", ranks=1) == [{"same_layouts": True}]


needs_bridge = pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge and its megatron-core")


@needs_bridge
def test_another_model_class_gets_the_same_adapter():
    assert_equals_one_process(run("checks:hybrid_model", ranks=1))


@needs_bridge
def test_provider_settings_reach_the_model_or_are_refused():
    (result,) = run("checks:provider_settings", ranks=1)
    assert result["none"][2] == 0
    assert result["set"] == ["fp64", "auto", 0.5]
    assert "Did you mean 'moe_router_dtype'" in result["unknown"]
    assert "follows from the recipe's own keys" in result["ours"]
    assert "Megatron refuses these settings" in result["impossible"]
