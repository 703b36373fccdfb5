"""`--rehearse` as a user runs it, with the Hub out of reach."""

import json
import re
from unittest import mock

import pytest

from lora_bridge.adapters.sharding import Sharding
from lora_bridge.cli import main
from tests.support.ranks import HAS_BRIDGE, MEGATRON, Ranks

needs_bridge = pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")


def rehearse(recipe, *overrides):
    return main(["train", "--recipe", recipe, "--rehearse", *overrides])


def rehearse_without_gradient_sums(*arguments):
    with mock.patch.object(Sharding, "with_summed_gradient", lambda self, weight, factor, shared: weight):
        return rehearse(*arguments)


@pytest.mark.slow
@needs_bridge
def test_a_layout_is_rehearsed_on_the_users_own_file(tmp_path, capsys):
    """These ranks start without the CPU runtime, as a user's do."""
    rows = [{"question": "Count to " + "9" * n, "answer": "one " * n} for n in range(1, 11)]
    rows.append({"question": "A prompt that fills the rehearsal's length. " * 50, "answer": "Yes"})
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    overrides = [f"data.path={tmp_path / 'rows.jsonl'}", "parallel.pp=2", f"output_dir={tmp_path / 'out'}"]
    assert Ranks(2, join=False, fresh=True).run(rehearse, "qwen3-30b-a3b-sft", *overrides) == [0, 0]
    output = capsys.readouterr().out
    assert "11 rows kept" in output
    assert "30.5 GB for weights" in output
    assert output.count("Rehearsal passed") == 1
    assert not (tmp_path / "out").exists()


@needs_bridge
def test_a_wrong_gradient_fails_the_rehearsal(capsys):
    two_ranks = Ranks(2, prepare=MEGATRON, join=False, fresh=True)
    assert two_ranks.run(rehearse_without_gradient_sums, "gpt-oss-20b-sft", "parallel.tp=2", "parallel.ep=2") == [1, 1]
    assert re.search("Rehearsal FAILED: .*gradients differ", capsys.readouterr().out)


def test_grpo_is_rehearsed(capsys):
    assert Ranks(join=False, fresh=True).run(rehearse, "gpt-oss-20b") == [0]
    assert "Rehearsal passed" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["qwen3.5-35b-a3b-sft", "qwen3.5-35b-a3b"])
def test_the_hybrid_recipes_are_rehearsed(recipe, capsys):
    assert Ranks(join=False, fresh=True).run(rehearse, recipe, "engine=transformers", "parallel.ep=1") == [0]
    output = capsys.readouterr().out
    assert "69.3 GB for weights" in output
    assert "Rehearsal passed" in output
