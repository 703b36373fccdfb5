"""Megatron-Bridge's own `finetune` trains our `LoRA`, and resumes it exactly."""

import json

import pytest

from lora_bridge.cli import main
from lora_bridge.rehearsal.miniature import byte_tokenizer
from tests.support.ranks import HAS_BRIDGE, MEGATRON, Ranks
from tests.tiny_models import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")]
ADAPTER = "nemo_experiments/default/checkpoints/iter_0000004/hf"


@pytest.mark.parametrize(
    ("recipe", "family", "num_ranks", "targets"),
    [("gpt-oss-20b", "gpt_oss", 1, None), ("qwen3-30b-a3b", "qwen3_moe", 2, ["experts"])],
)
def test_a_stopped_run_resumes_to_the_same_adapter(recipe, family, num_ranks, targets, tmp_path):
    model, data, whole, resumed = (tmp_path / name for name in ("model", "data", "whole", "resumed"))
    for folder in (data, whole, resumed):
        folder.mkdir()
    tiny_model(family).save_pretrained(model)
    byte_tokenizer().save_pretrained(model)
    rows = [{"input": f"{number} + 1 is", "output": f"just {number + 1}"} for number in range(24)]
    (data / "training.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    def losses(folder, **options):
        ranks = Ranks(num_ranks, prepare=MEGATRON, fresh=True)
        script = "tests.integrations.bridge_finetune:run_documented_script"
        return ranks.run(script, recipe, model, data, folder, targets=targets, **options)[0]

    expected = losses(whole)
    assert expected[-1] < expected[0] - 0.1
    assert [losses(resumed, stop_after=2), losses(resumed)] == [expected[:2], expected[2:]]
    files = [folder / ADAPTER / "adapter_model.safetensors" for folder in (whole, resumed)]
    assert files[0].read_bytes() == files[1].read_bytes()
    assert main(["verify", str(resumed / ADAPTER), "--base-model", str(model)]) == 0
