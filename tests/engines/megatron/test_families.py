"""Hybrids, latent attention, and the embeddings and the head, on real Megatron against one process."""

import pytest
from transformers import AutoConfig

from tests.engines.megatron.layouts import EVERYTHING, FAMILY_LAYOUTS, FAULTS, Layout
from tests.engines.megatron.test_layouts import assert_equals_one_process, has_gpus, needs_bridge, run
from tests.rehearsal.test_rehearse import rehearse
from tests.support.ranks import MEGATRON, Ranks, check_id, checks_in

pytestmark = needs_bridge
QUICK_LAYOUTS = ("qwen3_5_moe-tp2-ep2", "deepseek_v3-tp2-ep2")


@pytest.mark.parametrize(
    "name", [name if name in QUICK_LAYOUTS else pytest.param(name, marks=pytest.mark.slow) for name in FAMILY_LAYOUTS]
)
def test_three_steps_equal_one_process_and_stock_transformers(name):
    layout = FAMILY_LAYOUTS[name]
    if has_gpus(layout.ranks) and not layout.runs_on_gpus:
        pytest.skip("This has no fp32 kernel. Hide the GPUs to run it on the CPU runtime.")
    every_rank = run("families:compare_with_both", layout, ranks=layout.ranks)
    assert_equals_one_process(every_rank)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_comparison_notices_a_wrong_mapping_and_a_leak_between_samples(fault):
    layout = FAULTS[fault]
    ranks = Ranks(layout.ranks, prepare=MEGATRON)
    errors = ranks.run("tests.engines.megatron.families:with_a_fault", fault, layout)[0]["errors"]
    assert min(errors["gradients"], errors["stock gradients"]) > 1e-2


def test_absorbed_attention_refuses_the_projection_that_it_would_skip_and_trains_the_others():
    (result,) = run("families:absorbed_attention", ranks=1)
    assert "linear_kv_down_proj" in result["called"]
    assert "linear_kv_up_proj" not in result["called"]
    assert "layers.0.self_attn.kv_b_proj: absorbed MLA" in result["refusal"]
    assert result["trained"] == ["kv_a_proj_with_mqa", "q_a_proj", "q_b_proj"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v3"])
def test_a_bfloat16_base_trains_and_keeps_the_routers_bias_exact(family):
    (result,) = run("families:in_bfloat16", Layout(1, family, lora=EVERYTHING), ranks=1)
    ours, in_fp32 = result["losses"]
    assert ours[2] < ours[1] < ours[0]
    assert ours == pytest.approx(in_fp32, rel=0.02)
    assert result["biases"][0] == result["biases"][1]
    assert len(result["biases"][0]) == (family == "deepseek_v3")


@pytest.mark.slow
@pytest.mark.parametrize("check", checks_in("tests.engines.megatron.hosted"), ids=check_id)
def test_in_a_trainer_on_megatron_bridge(check, tmp_path):
    Ranks(2, prepare=MEGATRON).run(check, tmp_path)


def test_a_delta_net_kernel_that_cannot_pack_is_refused_before_the_first_step():
    (refusal,) = run("families:refusal_of", {"gdn_kernel_backend": "torch"}, ranks=1)
    assert "packs its samples" in refusal


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("deepseek_v3", ["parallel.tp=2", "parallel.ep=2"]),
        ("glm4_moe", ["parallel.pp=2"]),
        ("qwen3_next", ["parallel.cp=2"]),
    ],
)
def test_the_full_size_model_rehearses(family, layout, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    overrides = [f"model.path={tmp_path}", "train.batch_size=2", *layout]
    two_ranks = Ranks(2, prepare=MEGATRON, join=False, fresh=True)
    assert two_ranks.run(rehearse, "qwen3-30b-a3b-sft", *overrides) == [0, 0]
