"""Kills training runs with SIGKILL at random moments, and checks that each resumes to the uninterrupted result.

python scripts/fault_injection.py [--kills 30] [--seed 0] [key=value ...]

The model is a small random Qwen3-MoE in bf16, on the CPU. Every second kill is aimed at a save. Each run is a fork of
this process, so the imports are paid for once.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

RECIPE = """
engine: transformers
model: {path: model, dtype: bfloat16}
lora: {rank: 4, dropout: 0.1, targets: [attention, experts]}
data: {path: "generated:mixed", eval_rows: 2}
train: {steps: 7, batch_size: 3, lr: 1e-2, warmup_steps: 2, schedule: cosine, save_every: 2, eval_every: 3}
"""
_TIMEOUT_SECONDS = 600


def start(work: Callable[[], int], log: Path) -> BaseProcess:
    """Starts `work` in a fork, whose output goes to `log`."""

    def child() -> None:
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        sys.exit(work())

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    return process


def run_to_end(work: Callable[[], int], log: Path) -> None:
    """Runs `work` in a fork, and exits with its log if it fails."""
    process = start(work, log)
    process.join(_TIMEOUT_SECONDS)
    process.kill()
    if process.exitcode != 0:
        sys.exit(f"{log.read_text()}\nThe run above ended with status {process.exitcode}.")


def save_model(folder: Path) -> int:
    import torch
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    from lora_bridge.rehearsal.miniature import byte_tokenizer

    tokenizer = byte_tokenizer()
    sizes = {"hidden_size": 32, "head_dim": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
    torch.manual_seed(0)
    Qwen3MoeForCausalLM(Qwen3MoeConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return 0


def result_of(folder: Path) -> dict[str, Any]:
    """Reads all that a run leaves, except its timings and its own path."""
    from safetensors.numpy import load_file

    result: dict[str, Any] = {}
    for path in folder.rglob("*"):
        content: Any = None
        if path.suffix == ".safetensors":
            content = {key: (tensor.shape, tensor.tobytes()) for key, tensor in load_file(path).items()}
        elif path.suffix == ".jsonl":
            lines = map(json.loads, path.read_text().splitlines())
            content = [{key: value for key, value in line.items() if "second" not in key} for line in lines]
        result[str(path.relative_to(folder))] = content
    return result


def saves_under_way(folder: Path) -> set[str]:
    """Lists the checkpoints and adapters that are being written. Each has a hidden name until it is whole."""
    try:
        names = [*os.listdir(folder), *os.listdir(folder / "checkpoints")]
    except FileNotFoundError:
        return set()
    return {name for name in names if name.startswith((".step-", ".adapter."))}


def watch_saves(process: BaseProcess, folder: Path, stop_at: int | None = None) -> list[float]:
    """Waits until save number `stop_at` begins or the run ends. Returns how long each save was seen for."""
    spans: dict[str, tuple[float, float]] = {}
    while process.is_alive() and (stop_at is None or len(spans) <= stop_at):
        now = time.monotonic()
        spans |= {name: (spans.get(name, (now, now))[0], now) for name in saves_under_way(folder)}
        time.sleep(0.0005)
    return [last - first for first, last in spans.values()]


def inject_faults(root: Path, num_kills: int, seed: int, overrides: list[str]) -> int:
    from lora_bridge.cli import main as lora_bridge

    def training(folder: Path) -> Callable[[], int]:
        return lambda: lora_bridge(["train", "--recipe", str(root / "faults.yaml"), f"output_dir={folder}", *overrides])

    (root / "faults.yaml").write_text(RECIPE)
    run_to_end(lambda: save_model(root / "model"), root / "model.log")
    run_to_end(training(root / "uninterrupted"), root / "uninterrupted.log")
    expected = result_of(root / "uninterrupted")
    # A second run, with warm caches, gives the span of time that the kills are spread over.
    began = time.monotonic()
    save_seconds = watch_saves(start(training(root / "timed"), root / "timed.log"), root / "timed") or [0.0]
    run_seconds = time.monotonic() - began

    generator = random.Random(seed)
    kills = in_saves = failures = 0
    while kills < num_kills:
        folder = Path(tempfile.mkdtemp(prefix="killed-", dir=root))
        log = folder.with_suffix(".log")
        process = start(training(folder), log)
        if kills % 2:
            watch_saves(process, folder, stop_at=(save := generator.randrange(len(save_seconds))))
        process.join(generator.uniform(0, save_seconds[save] if kills % 2 else run_seconds))
        process.kill()
        process.join()
        if process.exitcode == 0:  # It finished first, so this is no kill.
            continue
        if process.exitcode != -signal.SIGKILL:
            sys.exit(f"{log.read_text()}\nThe run above failed by itself.")

        saves = saves_under_way(folder)
        metrics = folder / "metrics.jsonl"
        num_logged = metrics.read_text().count("\n") if metrics.exists() else 0
        moment = f"{num_logged} steps logged"
        moment += "".join(f", inside {name}" for name in saves)
        run_to_end(training(folder), log)
        result = result_of(folder)
        differing = sorted(key for key in result | expected if result.get(key, ...) != expected.get(key, ...))
        kills += 1
        in_saves += bool(saves)
        failures += bool(differing)
        print(f"kill {kills}: {moment}: {f'DIFFERS in {differing}' if differing else 'identical'}", flush=True)
    print(f"{kills - failures} of {kills} runs resumed to the uninterrupted result; {in_saves} were killed in a save.")
    return 1 if failures else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args()
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # This checkout, whether or not it is installed.
    with tempfile.TemporaryDirectory() as root:
        # Neither thread pools nor a GPU context survive a fork.
        os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", LORA_BRIDGE_CACHE=f"{root}/cache")
        for module in ("lora_bridge.trainer.session", "transformers.models.qwen3_moe.modeling_qwen3_moe"):
            import_module(module)
        return inject_faults(Path(root), arguments.kills, arguments.seed, arguments.overrides)


if __name__ == "__main__":
    sys.exit(main())
