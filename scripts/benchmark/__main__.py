"""Measures lora_bridge and its peers on the same work, one process at a time.

    python -m scripts.benchmark [PATTERN ...] [--json FILE]

A pattern picks the cases whose names match it, such as "layer" or "gpt-oss.*rank=16". Cases whose peer is not
installed are left out.
"""

import argparse
import json
import os
import re
import statistics
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.utils.logging import disable_progress_bar

from lora_bridge.adapters.precision import matmul_dtype
from scripts.benchmark import dpo, export, grpo, layer, megatron_layer, memory, rollouts, sampling, sft, step
from scripts.benchmark.measure import Case, Options, Result, in_own_process

# Relative. In bf16 the contestants round differently, which flips some routes in a whole model.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN")
    parser.add_argument("--only", help="a pattern for the contestants to run")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 where the device has it")
    parser.add_argument("--repeats", type=int, help="timed runs after one warm-up; default: 3 on a CPU, 20 on a GPU")
    parser.add_argument(
        "--rounds", type=int, default=1, help="turns for each contestant; more even out a drifting machine"
    )
    parser.add_argument("--limit", type=int, default=0, metavar="SECONDS", help="stop a first pass that takes longer")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()

    disable_progress_bar()
    gpu = in_own_process(lambda: torch.cuda.get_device_name() if torch.cuda.is_available() else None)
    device = torch.device("cuda", 0) if gpu else torch.device("cpu")
    dtype = getattr(torch, arguments.dtype) if arguments.dtype else matmul_dtype(device, torch.bfloat16)
    options = Options(device, dtype, arguments.repeats or (20 if gpu else 3), arguments.random_weights, arguments.limit)
    machine = {"device": gpu or f"CPU, {os.cpu_count()} cores", "dtype": str(dtype).removeprefix("torch.")}
    machine |= {package: version(package) for package in ("torch", "transformers", "peft")}
    print(", ".join(f"{key} {value}" for key, value in machine.items()), flush=True)

    report: dict = {"version": 1, "machine": machine, "cases": {}}
    failed = False
    for module in (layer, step, sft, dpo, sampling, grpo, rollouts, megatron_layer, export, memory):
        for case in module.cases(options):
            if arguments.patterns and not any(re.search(pattern, case.name) for pattern in arguments.patterns):
                continue
            contestants = {name: run for name, run in case.contestants.items() if re.search(arguments.only or "", name)}
            rounds = [
                {n: in_own_process(run, options) for n, run in contestants.items()} for _ in range(arguments.rounds)
            ]
            outcomes = {name: _pooled([turns[name] for turns in rounds]) for name in contestants}
            results = {name: result for name, result in outcomes.items() if isinstance(result, Result)}
            faults = [f"{name} failed: {error}" for name, error in outcomes.items() if name not in results]
            disagreements = _disagreements(results, _TOLERANCES[dtype])
            print("\n".join(["", case.name, *faults, *(disagreements or _table(case, results))]), flush=True)
            failed |= bool(faults or disagreements)
            if not disagreements:
                report["cases"][case.name] = {name: _summary(result) for name, result in results.items()}
            if arguments.json:
                arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    return int(failed)


def _pooled(turns: list[Any]) -> Result | Exception:
    if error := next((turn for turn in turns if isinstance(turn, Exception)), None):
        return error
    seconds = [each for turn in turns for each in turn.seconds]
    return replace(turns[0], seconds=seconds, peak_bytes=max(turn.peak_bytes for turn in turns))


def _disagreements(results: dict[str, Result], tolerance: float) -> list[str]:
    checks = [(name, result.check) for name, result in results.items() if result.check]
    return [
        f"No timings: the {key} of {name} differs from that of {checks[0][0]} by {error:.1e}."
        for name, check in checks[1:]
        for key, expected in checks[0][1].items()
        if not (error := np.linalg.norm(np.subtract(check[key], expected)) / np.linalg.norm(expected)) < tolerance
    ]


def _summary(result: Result) -> dict:
    return {
        "median_seconds": statistics.median(result.seconds),
        "seconds": result.seconds,
        "peak_bytes": result.peak_bytes,
        "figures": result.metrics,
    }


def _table(case: Case, results: dict[str, Result]) -> list[str]:
    lines = [f"  {'':<21}{'median ms':>11}{'spread':>8}{'x first':>9}{'tokens/s':>11}{'peak MB':>9}"]
    medians = {name: statistics.median(result.seconds) for name, result in results.items()}
    for name, result in results.items():
        median, spread = medians[name], max(result.seconds) - min(result.seconds)
        rate = f"{case.tokens / median:,.0f}" if case.tokens else ""
        metrics = "".join(f"  {label} {value:,.1f}".removesuffix(".0") for label, value in result.metrics.items())
        lines.append(
            f"  {name:<21}{median * 1e3:>11,.2f}{spread / median:>8.0%}{median / next(iter(medians.values())):>9.2f}"
            f"{rate:>11}{result.peak_bytes / 1e6:>9,.0f}{metrics}"
        )
    return lines


if __name__ == "__main__":
    sys.exit(main())
