"""Runs `lora-bridge train`. While the node's disk has a file `pause-N`, it waits before step N and leaves `paused`."""

import sys
import time
from pathlib import Path
from unittest import mock

from lora_bridge.cli import main
from lora_bridge.tasks.sft.task import SftTask

train_step = SftTask.train_step


def pausing(task, step, lr):
    if (pause := Path(f"pause-{step}")).exists():
        Path("paused").touch()
        while pause.exists():
            time.sleep(0.1)
    return train_step(task, step, lr)


if __name__ == "__main__":
    with mock.patch.object(SftTask, "train_step", pausing):
        sys.exit(main(["train", *sys.argv[1:]]))
