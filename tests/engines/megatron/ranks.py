"""`python -m tests.engines.megatron.ranks FOLDER [NAME...]`, once per rank: runs every check for this number of ranks.

It skips those that FOLDER shows as started, so a second launch goes on after a check that failed.
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from lora_bridge.cpu_runtime import cpu_runtime_enabled
from lora_bridge.engines.processes import join_processes


def main(folder, *only):
    # Megatron may be imported only once the runtime is on.
    from tests.engines.megatron import checks
    from tests.engines.megatron.layouts import LAYOUTS
    from tests.engines.megatron.training import compare_with_one_process

    torch.backends.cuda.matmul.allow_tf32 = False
    layouts = {name: layout for name, layout in LAYOUTS.items() if cpu_runtime_enabled() or layout.runs_on_gpus}
    jobs = {name: (layout.ranks, partial(compare_with_one_process, layout)) for name, layout in layouts.items()}
    started = {path.name for path in Path(folder).glob("*")}
    for name, (ranks, job) in (jobs | checks.CHECKS).items():
        if ranks == dist.get_world_size() and name not in started and (not only or name in only):
            dist.barrier()  # so that a failure belongs to one check
            print(f"--- {name}")
            Path(folder, name).mkdir(parents=True, exist_ok=True)
            Path(folder, name, f"{dist.get_rank()}.json").write_text(json.dumps(job()))


if __name__ == "__main__":
    with join_processes("megatron"):
        main(*sys.argv[1:])
