"""Makes something happen in the middle of a run, in a process that has no pytest fixtures."""

from unittest import mock

from lora_bridge.tasks.sft.task import SftTask


def acting_before_step(chosen_step, action):
    """Returns a context in which SFT calls `action()` as it starts that step."""
    train_step = SftTask.train_step

    def hooked(task, step, lr):
        if step == chosen_step:
            action()
        return train_step(task, step, lr)

    return mock.patch.object(SftTask, "train_step", hooked)
