"""Under torchrun: what only several processes show, on the transformers engine. Ends by signalling torchrun."""

import os
import signal
import sys
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from lora_bridge import distributed
from lora_bridge.engines.processes import join_processes
from lora_bridge.errors import UserError
from lora_bridge.tasks.sft.task import SftTask
from lora_bridge.trainer.session import run_training
from tests.trainer.runs import Run

RANK = int(os.environ["RANK"])


def main(recipe_file, root):
    actions, train_step = {}, SftTask.train_step

    def hooked(task, step, lr):
        actions.pop(step, lambda: None)()
        return train_step(task, step, lr)

    def train(name, *overrides, at_step=None, action=None):
        actions[at_step] = action
        # Only the first rank can see output_dir, as on machines that share no disk.
        folder = root / name if RANK == 0 else root / "elsewhere" / name
        return run_training(Run(recipe_file, folder).recipe(*overrides), "transformers")

    def fail():
        raise UserError("The server is gone.")

    def signal_one_rank():
        if RANK == 1:
            signal.raise_signal(signal.SIGINT)

    def fill_disk():
        if RANK == 0:
            (root / "full" / "metrics.jsonl").symlink_to("/dev/full")

    def signal_torchrun():
        handler, received = signal.getsignal(signal.SIGTERM), []
        signal.signal(signal.SIGTERM, lambda *arguments: received.append(handler(*arguments)))
        if RANK == 0:
            os.kill(os.getppid(), signal.SIGTERM)
            while not received:
                time.sleep(0.01)

    SftTask.train_step = hooked
    with join_processes("transformers"):
        assert train("whole") == 0
        assert train("parts", at_step=3, action=signal_one_rank) == 130
        with pytest.raises(UserError, match="newest checkpoint is of step 5"):
            train("parts", at_step=6, action=fail)
        with pytest.raises(UserError, match=r"lora\.rank: was 3"):
            train("parts", "lora.rank=2")
        assert train("parts") == 0
        with pytest.raises(UserError, match="No space left"):
            train("full", at_step=1, action=fill_disk)

        # One rank fails while the other is elsewhere. It must give up waiting, and begin no save.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(distributed, "_FAILURE_TIMEOUT", timedelta(seconds=3))
            for failing_rank in (0, 1):
                with closing(distributed.Coordinator(distributed.World.current())) as everyone:
                    if failing_rank == RANK:
                        assert not everyone.all_failed()
                    dist.barrier()

        status = train("signalled", at_step=3, action=signal_torchrun)
        (root / f"status-{RANK}").write_text(str(status))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
