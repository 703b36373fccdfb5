import numpy as np
import pytest

from lora_bridge.tasks.grpo.losses import group_advantages


@pytest.mark.parametrize("scaled", [True, False])
def test_equal_rewards_give_exactly_zero(scaled):
    for size in (2, 3, 7, 8):
        for hundredths in range(101):
            assert group_advantages([hundredths / 100] * size, scaled=scaled) == [0.0] * size


def test_advantages_are_standard_scores_or_plain_differences():
    rewards = np.array([0.1, 0.7, 0.7, -2.0, 1.0])
    centred = rewards - rewards.mean()
    assert group_advantages(rewards.tolist(), scaled=False) == pytest.approx(centred)
    assert group_advantages(rewards.tolist(), scaled=True) == pytest.approx(centred / (rewards.std(ddof=1) + 1e-4))


def test_a_lone_outlier_is_bounded_and_rounding_noise_stays_small():
    assert max(group_advantages([0.1] * 7 + [1e300], scaled=True)) < 8**0.5
    assert max(map(abs, group_advantages([0.3] * 7 + [0.1 + 0.2], scaled=True))) < 1e-9


def test_an_answer_without_a_reward_is_no_part_of_the_baseline():
    assert group_advantages([1.0, None, 0.0], scaled=False) == [0.5, 0.0, -0.5]
    assert group_advantages([1.0, None, None], scaled=True) == [0.0] * 3
