"""What the release stored still opens whole, and continues as it did there."""

import pytest
import yaml

from lora_bridge import load_adapter, save_adapter
from tests.released import runs
from tests.released.runs import FIXTURES
from tests.support.ranks import Ranks


@pytest.mark.parametrize("written_for", ["adapter", "vllm", "sglang"])
@pytest.mark.parametrize("family", runs.FAMILIES)
def test_an_adapter_or_an_export_computes_what_it_did(family, written_for):
    model = load_adapter(runs.load_base(FIXTURES / family / "model"), FIXTURES / family / written_for)
    assert runs.logprobs_of(model) == pytest.approx(runs.recorded("logprobs", family, "adapted"), abs=1e-5)


@pytest.mark.parametrize("family", runs.FAMILIES)
def test_an_adapter_is_saved_again_as_it_was(family, tmp_path):
    stored = FIXTURES / family / "adapter"
    model = load_adapter(runs.load_base(FIXTURES / family / "model"), stored)
    save_adapter(model, tmp_path / "again")
    runs.assert_same_adapter(tmp_path / "again", stored)


@pytest.mark.parametrize("engine", runs.ENGINES)
@pytest.mark.parametrize("task", runs.STORED_RUNS)
def test_a_run_continues_as_it_did(task, engine, tmp_path):
    """The GRPO run's `lora.init_from` is gone, so its KL reference can only come from the checkpoint."""
    runs.resume(FIXTURES, tmp_path / "run", task, engine)
    stored_lines = runs.read_lines(FIXTURES / f"{task}-run" / "metrics.jsonl")
    assert runs.read_lines(tmp_path / "run" / "metrics.jsonl")[: runs.STORED_STEPS] == stored_lines
    runs.assert_same_curves(runs.curves_of(tmp_path / "run"), runs.recorded("resumed", task))
    final, expected = runs.tensors_of(tmp_path / "run" / "adapter"), runs.tensors_of(FIXTURES / f"{task}-final-adapter")
    runs.assert_same_tensors(final, expected, tolerance=1e-4)


@pytest.mark.parametrize("task", runs.STORED_RUNS)
def test_a_stored_recipe_keeps_every_value(task):
    stored = FIXTURES / f"{task}-run" / "recipe.yaml"
    expected = runs.flatten(yaml.safe_load(stored.read_text()))
    del expected["format_version"]
    assert runs.shown_recipe(stored).items() >= expected.items()


@runs.needs_bridge
@pytest.mark.parametrize("ranks", [2, 1], ids=["same layout", "unsharded"])
def test_a_megatron_distributed_checkpoint_continues_as_it_did(ranks, tmp_path):
    processes = Ranks(ranks, prepare=runs.WITH_MEGATRON, fresh=True)
    for curves in processes.run("tests.released.bridge_checks:resume_checkpoint", tmp_path / "adapter"):
        runs.assert_same_curves(curves, runs.recorded("resumed", "megatron"))
    loaded, saved = runs.tensors_of(tmp_path / "adapter"), runs.tensors_of(FIXTURES / "megatron" / "adapter")
    runs.assert_same_tensors(loaded, saved, tolerance=0)
