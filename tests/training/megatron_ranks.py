"""Runs on the Megatron engine that test_layouts.py compares. Launched with two ranks, and then with four."""

import os
import shutil
import sys
from pathlib import Path

from lora_bridge.training.engine_choice import join_processes
from lora_bridge.training.session import run_training
from tests.training.runs import Run, grpo_overrides

SHARDED = ("parallel.tp=2", "parallel.ep=2")


def main(recipe_file, root):
    def train(name, *overrides, copy_of=None):
        if copy_of and os.environ["RANK"] == "0":
            shutil.copytree(root / copy_of, root / name)
        assert run_training(Run(recipe_file, root / name, "engine=megatron").recipe(*overrides), "megatron") == 0

    with join_processes("megatron"):
        if os.environ["WORLD_SIZE"] == "4":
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


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
