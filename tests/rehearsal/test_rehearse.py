"""`--rehearse` as a user runs it, with the Hub out of reach."""

import json

import pytest

from tests.engines.megatron.layouts import HAS_BRIDGE
from tests.launch import launch

OFFLINE = {"HF_HUB_OFFLINE": "1"}
needs_bridge = pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")


def rehearse(recipe, *overrides, ranks, module="lora_bridge"):
    return launch(module, "train", "--recipe", recipe, "--rehearse", *overrides, ranks=ranks, env=OFFLINE)


@needs_bridge
def test_a_layout_is_rehearsed_on_the_users_own_file(tmp_path):
    rows = [{"question": "Count to " + "9" * n, "answer": "one " * n} for n in range(1, 11)]
    rows.append({"question": "A prompt that fills the rehearsal's length. " * 50, "answer": "Yes"})
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    overrides = [f"data.path={tmp_path / 'rows.jsonl'}"]
    output = rehearse("qwen3-30b-a3b-sft", *overrides, "parallel.pp=2", f"output_dir={tmp_path / 'out'}", ranks=2)
    assert "11 rows kept" in output
    assert "30.5 GB for weights" in output
    assert output.count("Rehearsal passed") == 1
    assert not (tmp_path / "out").exists()


@needs_bridge
def test_a_wrong_gradient_fails_the_rehearsal():
    with pytest.raises(AssertionError, match=r"(?s)status 1.*Rehearsal FAILED: .*gradients differ"):
        rehearse("gpt-oss-20b-sft", "parallel.tp=2", "parallel.ep=2", ranks=2, module="tests.rehearsal.without_a_sum")


def test_grpo_is_rehearsed():
    assert "Rehearsal passed" in rehearse("gpt-oss-20b", ranks=1)
