"""Timing, peak memory, and a process of its own for each contestant."""

import multiprocessing
import re
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Options:
    device: torch.device
    dtype: torch.dtype
    repeats: int
    random_weights: bool
    limit: int = 0  # seconds for one pass; 0 is none


@dataclass
class Result:
    """`peak_bytes` is what the work needed above what was held before it. `check` must agree between contestants."""

    seconds: list[float]
    peak_bytes: int
    check: dict[str, list[float]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    """Contestants whose results have a `check` are compared with the first of them."""

    name: str
    contestants: Mapping[str, Callable[[Options], Result]]
    tokens: int | None = None


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def start_memory_peak(device: torch.device) -> Callable[[], int]:
    """Returns a function that gives the peak since now, above the present use. On a CPU this needs Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - before

    def resident(key: str) -> int:
        return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    return lambda: resident("VmHWM") - before


def measure(work: Callable[[], Mapping[str, torch.Tensor] | None], options: Options) -> Result:
    """The first call of `work` warms up, and gives the values to check."""
    peak = start_memory_peak(options.device)
    signal.alarm(options.limit)
    # Up to 4096 entries, evenly spaced.
    check = {name: x.flatten()[:: -(-x.numel() // 4096)].float().tolist() for name, x in (work() or {}).items()}
    signal.alarm(0)
    seconds = []
    for _ in range(options.repeats):
        start = now()
        work()
        seconds.append(now() - start)
    return Result(seconds, peak(), check)


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Forked, so that the imports are paid once. The parent must not have used the GPU or torch's threads."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run() -> None:
        try:
            sender.send(function(*arguments))
        except Exception as error:
            traceback.print_exc()
            sender.send(RuntimeError(f"{type(error).__name__}: {str(error)[:80]}"))

    process = context.Process(target=run)
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        if process.exitcode == -signal.SIGALRM:
            return TimeoutError("its first pass was stopped at the limit")
        return RuntimeError("its process was killed, most likely for memory")
    finally:
        process.join()


def on_two_ranks(function: Callable[[Options], Result], options: Options) -> Result:
    """Rank 0's result. Call it in a contestant's process, before that has done any work."""
    with tempfile.TemporaryDirectory() as folder:

        def run(rank: int) -> Result:
            torch.set_num_threads(max(1, torch.get_num_threads() // 2))
            dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
            result = function(options)
            dist.barrier()
            return result

        other = multiprocessing.get_context("fork").Process(target=run, args=(1,), daemon=True)
        other.start()
        result = run(0)
        other.join()
        return result
