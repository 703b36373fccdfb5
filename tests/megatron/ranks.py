"""`python -m tests.megatron.ranks FOLDER [NAME...]`, once per rank: runs every check for this number of ranks."""

import json
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from lora_bridge.training.engine_choice import join_processes


def main(folder, *only):
    # Megatron may be imported only once the runtime is on.
    from tests.megatron import checks
    from tests.megatron.layouts import LAYOUTS
    from tests.megatron.training import compare_with_one_process

    torch.backends.cuda.matmul.allow_tf32 = False
    jobs = {name: (layout.ranks, partial(compare_with_one_process, layout)) for name, layout in LAYOUTS.items()}
    results = {}
    for name, (ranks, job) in (jobs | checks.CHECKS).items():
        if ranks == dist.get_world_size() and (not only or name in only):
            print(f"--- {name}")
            results[name] = job()
            Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    with join_processes("megatron"):
        main(*sys.argv[1:])
