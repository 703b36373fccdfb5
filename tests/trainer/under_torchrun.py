"""A rank of a run that sends SIGTERM to torchrun during its third step, as a cluster's scheduler would."""

import os
import signal
import sys
import time
from pathlib import Path

from lora_bridge.cli import main
from tests.trainer.interruptions import acting_before_step


def signal_torchrun():
    """Returns on the first rank only once torchrun has passed the signal on, so that it arrives in this step."""
    handler = signal.getsignal(signal.SIGTERM)
    received = []
    signal.signal(signal.SIGTERM, lambda *arguments: received.append(handler(*arguments)))
    if os.environ["RANK"] == "0":
        os.kill(os.getppid(), signal.SIGTERM)
        while not received:
            time.sleep(0.01)


if __name__ == "__main__":
    status_folder, *arguments = sys.argv[1:]
    with acting_before_step(3, signal_torchrun):
        status = main(["train", *arguments])
    Path(status_folder, f"status-{os.environ['RANK']}").write_text(str(status))
