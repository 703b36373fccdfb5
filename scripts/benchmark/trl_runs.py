"""What the cases against TRL's trainers share."""

import signal
from itertools import pairwise
from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback

from scripts.benchmark.measure import Options, now


def trainer_settings(options: Options) -> dict[str, Any]:
    return {
        "use_cpu": options.device.type == "cpu",
        "bf16": options.dtype == torch.bfloat16,
        "max_steps": options.repeats + 1,
        "router_aux_loss_coef": 0.0,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "logging_steps": 1,
        "disable_tqdm": True,
    }


def time_steps(trainer: Any, options: Options) -> list[float]:
    """The seconds of each step after the first."""
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            signal.alarm(0)
            ends.append(now())

    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Clock())
    signal.alarm(options.limit)
    trainer.train()
    return [end - start for start, end in pairwise(ends)]
