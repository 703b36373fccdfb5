"""A GRPO run that learns nothing says so."""

import pytest

from lora_bridge.trainer.stalls import StallWatch, closing_warning

GRPO = ("task=grpo", "train.batch_size=2", "grpo.group_size=2", "rollout.max_new_tokens=2")
HEALTHY = {"flat_groups": 0.5, "truncated": 0.5, "reward": 0.5}
FLAT = HEALTHY | {"flat_groups": 1.0}


def test_a_real_run_warns_after_five_steps_and_ends_with_the_warning(run, tmp_path, capsys):
    (tmp_path / "reward.py").write_text("def nothing(**_):\n    return 0.0\n")
    overrides = (*GRPO, f"grpo.reward={tmp_path / 'reward.py'}:nothing")
    run.train(*overrides)
    lines = capsys.readouterr().out.splitlines()
    assert run.column("grad_norm") == [0] * 6
    (index,) = (i for i, line in enumerate(lines) if line.startswith("warning: In steps 1 to 5, nothing was learnt"))
    assert lines[index - 1].startswith("step 5/6")
    assert lines[-1].startswith("warning: In all steps of this run, nothing was learnt")
    assert "rollout.max_new_tokens=2" in lines[-1]
    run.train(*overrides)
    assert capsys.readouterr().out.splitlines()[-1] == lines[-1]


@pytest.mark.parametrize(
    ("metrics", "mask_truncated", "cause"),
    [
        (FLAT | {"reward": 0.0}, False, "may not recognise the answers' format"),
        (FLAT | {"reward": 1.0}, False, "may already solve"),
        (FLAT, False, "rollout.temperature"),
        (FLAT | {"truncated": 0.95}, False, "95% of the answers were cut off"),
        (HEALTHY | {"truncated": 1.0}, True, "grpo.mask_truncated leaves those out"),
        (HEALTHY | {"truncated": 1.0}, False, "only ranked unfinished answers"),
    ],
)
def test_the_likely_cause_is_named(metrics, mask_truncated, cause, run):
    assert cause in closing_warning(run.recipe(*GRPO, f"grpo.mask_truncated={mask_truncated}"), [metrics] * 2)


def test_a_run_that_learns_now_and_then_gets_no_warning(run):
    recipe = run.recipe(*GRPO)
    steps = [HEALTHY, *[FLAT] * 4] * 3
    watch = StallWatch(recipe)
    assert not any(watch.warning_after(step, metrics) for step, metrics in enumerate(steps, 1))
    assert closing_warning(recipe, steps) is None
    assert "In the last 5 steps" in closing_warning(recipe, [*steps, FLAT])


def test_the_warning_is_repeated_only_now_and_then(run):
    watch = StallWatch(run.recipe(*GRPO))
    assert [step for step in range(1, 120) if watch.warning_after(step, FLAT)] == [5, 55, 105]
