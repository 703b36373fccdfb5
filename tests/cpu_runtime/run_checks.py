"""One rank of test_runtime.py: runs every `check_*` function and writes each one's traceback, or null, as JSON."""

import importlib
import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from lora_bridge.cpu_runtime import enable_cpu_runtime


def main(folder):
    enable_cpu_runtime()
    enable_cpu_runtime()  # a second call must be harmless
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    failures = {}
    for topic in ("kernels", "attention", "process"):
        for name, check in vars(importlib.import_module(f"tests.rehearsal.{topic}_checks")).items():
            if name.startswith("check_"):
                failures[name.removeprefix("check_")] = failure_of(check)
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()


def failure_of(check):
    torch.manual_seed(0)
    try:
        check()
    except BaseException:  # pytest.raises fails with one that is not an Exception
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    main(sys.argv[1])
