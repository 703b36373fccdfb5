"""Which attention kernel and which fusions a Megatron model gets on a GPU."""

import pytest
import torch

from tests.engines.megatron.test_layouts import assert_equals_one_process
from tests.support.ranks import HAS_BRIDGE, MEGATRON, Ranks
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")

AMPERE, HOPPER = (8, 0), (9, 0)
CUDNN = (9, 24, 0)


def run(function, *args, ranks=1, **options):
    return Ranks(ranks, prepare=MEGATRON).run(
        f"tests.engines.megatron.kernel_choice_checks:{function}", *args, **options
    )


def saved(family, folder):
    tiny_model(family).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("capability", "cudnn", "expected"),
    [
        (HOPPER, CUDNN, ["Attention: cuDNN's fused kernel"]),
        (AMPERE, CUDNN, ["will run attention unfused", "requires sm90"]),
        (HOPPER, (9, 17, 1), ["will run attention unfused", "cuDNN version < 9.18"]),
    ],
)
def test_te_is_asked_and_its_reasons_are_shown(capability, cudnn, expected, tmp_path):
    ((printed, went_on),) = run("attention_report", saved("gpt_oss", tmp_path), capability, cudnn)
    assert went_on
    assert all(text in printed for text in expected), printed


def test_context_parallelism_without_a_kernel_is_refused_before_the_download(tmp_path):
    saved("gpt_oss", tmp_path)
    assert [went_on for _, went_on in run("attention_report", tmp_path, HOPPER, CUDNN, cp=2, ranks=2)] == [True, True]
    for capability, dtype in ((AMPERE, torch.bfloat16), (HOPPER, torch.float32)):
        for message, went_on in run("attention_report", tmp_path, capability, CUDNN, dtype, cp=2, ranks=2):
            assert "has no attention kernel" in message
            assert not went_on


def test_a_te_that_cannot_be_asked_does_not_stop_the_run(tmp_path):
    ((printed, went_on),) = run("report_of_another_te", saved("qwen3", tmp_path))
    assert went_on
    assert "could not be asked for its attention kernel. TypeError: new argument" in printed


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen3_moe", {"bias_activation_fusion", "apply_rope_fusion", "moe_permute_fusion"}),
        ("qwen3", {"bias_activation_fusion", "apply_rope_fusion"}),
        ("gpt_oss", {"moe_permute_fusion"}),  # Its fused activation is wrong, and its RoPE is YaRN.
    ],
)
def test_the_fusions_of_bridges_recipes_are_on(family, expected, tmp_path):
    assert run("fusions_on_a_gpu", saved(family, tmp_path)) == [expected]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "parallel"), [("qwen3_moe", {"ep": 2}), ("qwen3", {"tp": 2})])
def test_the_fused_activation_trains_as_one_process(family, parallel):
    assert_equals_one_process(run("train_with_fused_activation", family, ranks=2, **parallel))
