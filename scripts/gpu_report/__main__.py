"""Runs everything that needs a GPU, most important first, on random weights and with no network.

    python -m scripts.gpu_report [STAGE ...] [--out FOLDER] [--minutes N]

Each stage is a process of its own, so one that fails or hangs does not stop the next. Results are printed and appended
to FOLDER/report.jsonl as they arrive, and each stage's whole output goes to FOLDER/STAGE.log. Without a GPU the stages
run on miniatures, which checks this script and measures nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from scripts.gpu_report.report import ROOT, Report

# Each stage, with the seconds that it may take on a GPU. Time that a stage does not need passes on to the next.
_STAGES = {"kernels": 70, "decode": 90, "grpo": 200, "sft": 60, "tests": 100, "megatron": 70}
_SHOWN_LINES = 15


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"default: {' '.join(_STAGES)}")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-report"), metavar="FOLDER")
    parser.add_argument("--minutes", type=float, help="the limit for all these stages; default: under 10 for all six")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.stages if name not in _STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}. The stages are {', '.join(_STAGES)}.")
    limits = {name: _STAGES[name] for name in arguments.stages or _STAGES}
    stretch = 1 if arguments.minutes is None else 60 * arguments.minutes / sum(limits.values())

    folder = arguments.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    deadline, failed = time.monotonic(), []
    with tempfile.TemporaryDirectory() as scratch:
        for name, seconds in limits.items():
            deadline += seconds * stretch
            if not _run_stage(name, folder, scratch, deadline):
                failed.append(name)
    print(f"{'Failed: ' + ', '.join(failed) if failed else 'No stage failed'}. The results are in {folder}.")
    return int(bool(failed))


def _run_stage(name: str, folder: Path, scratch: str, deadline: float) -> bool:
    """Runs one stage until `deadline` at the latest, and returns whether it ended well."""
    report, log_path, start = Report(folder, name), folder / f"{name}.log", time.monotonic()
    command = [sys.executable, "-m", "scripts.gpu_report.stages", name, str(folder), scratch]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with log_path.open("w") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.2)
                report.print_new()
            status = process.poll()
        finally:
            _end_with_children(process)
    outcome = "out of time" if status is None else "failed" if status else "done"
    report.write(outcome=outcome, seconds=round(time.monotonic() - start))
    report.print_new()
    if status != 0:
        print("\n".join(f"    {line}" for line in log_path.read_text(errors="replace").splitlines()[-_SHOWN_LINES:]))
    return status == 0


def _end_with_children(process: subprocess.Popen) -> None:
    """Ends a stage that is still running. torchrun's workers have process groups of their own, and hold the GPU."""
    if process.poll() is None:
        for each in (*psutil.Process(process.pid).children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


if __name__ == "__main__":
    sys.exit(main())
