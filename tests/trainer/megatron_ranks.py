"""Runs on the Megatron engine that test_layouts.py compares. Forks two ranks and then four, to import once."""

import importlib
import os
import shutil
import signal
import sys
from pathlib import Path

from torch.multiprocessing import start_processes

from lora_bridge.cpu_runtime import enable_cpu_runtime
from lora_bridge.engines.processes import join_processes
from lora_bridge.trainer.session import run_training
from tests.trainer.runs import Run, grpo_overrides

SHARDED = ("parallel.tp=2", "parallel.ep=2")


def run_rank(rank, world_size, recipe_file, root):
    signal.alarm(600)  # Should the launcher give up, it ends only the parent.
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size)))

    def train(name, *overrides, copy_of=None):
        if copy_of and rank == 0:
            shutil.copytree(root / copy_of, root / name)
        assert run_training(Run(recipe_file, root / name, "engine=megatron").recipe(*overrides), "megatron") == 0

    with join_processes("megatron"):
        if world_size == 4:
            train("dp4", copy_of="half")
            return
        train("whole", *SHARDED)
        train("half", *SHARDED, "train.steps=3")
        train("pp2", "parallel.pp=2", copy_of="half")
        train("from-transformers", *SHARDED)

        bf16 = ("model.dtype=bfloat16", "lora.dropout=0.1")
        grpo = grpo_overrides(recipe_file, root / "whole" / "adapter")
        # With two data-parallel ranks, the optimizer's state is sharded over them.
        for task, settings in (("sft", (*bf16, "parallel.ep=2")), ("grpo", (*bf16, *SHARDED, *grpo))):
            train(f"{task}-whole", *settings)
            train(f"{task}-halves", *settings, "train.steps=3")
            train(f"{task}-halves", *settings)


def main(recipe_file, root):
    enable_cpu_runtime()
    importlib.import_module("megatron.bridge")
    for world_size in (2, 4):
        start_processes(run_rank, (world_size, recipe_file, root), nprocs=world_size, start_method="fork")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
