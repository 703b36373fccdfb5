"""What waiting costs a GRPO step: a slow judge, and a slow server with and without sampling one step ahead.

The judge and the server only sleep, as remote ones leave the trainer's machine idle. The training is real.
"""

import json
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmark.measure import Case, Options, Result, measure
from scripts.benchmark.models import SMOLLM2

_JUDGES = """
import asyncio, time

async def waits(response):
    await asyncio.sleep(1)
    return len(response)

def blocks(response):
    time.sleep(1)
    return len(response)
"""


def cases(options: Options) -> Iterator[Case]:
    yield Case("judge 256 answers of 1 s", {"async": partial(_judge, "waits"), "plain": partial(_judge, "blocks")})
    if not options.random_weights:
        yield Case("overlap SmolLM2 4x8", {f"max_staleness={n}": partial(_steps, n) for n in (0, 1)})


def _judge(function: str, options: Options) -> Result:
    from lora_bridge.rewards import Answer, load_reward

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "judges.py").write_text(_JUDGES)
        with closing(load_reward(f"{folder}/judges.py:{function}", timeout_seconds=30)) as reward:
            seconds = []
            for _ in range(options.repeats):  # With no warm-up, since the first call starts the processes.
                start = time.perf_counter()
                scores = reward.score([Answer("Question", "x" * length) for length in range(256)])
                seconds.append(time.perf_counter() - start)
    return Result(seconds, 0, {"rewards": [score.total for score in scores]}, {"first s": seconds[0]})


def _steps(staleness: int, options: Options) -> Result:
    from lora_bridge.recipe import load_recipe
    from lora_bridge.trainer.building import build_engine, build_task

    with _SleepingServer() as server, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def timed_steps(staleness: int) -> Result:
            rollout = (
                f"rollout={{backend: vllm, url: 'http://127.0.0.1:{server.server_port}', max_staleness: {staleness}}}"
            )
            grpo = "grpo={reward: checksum, max_logprob_gap: 1000}"  # The server's log-probabilities are made up.
            recipe = load_recipe("smollm2-grpo-cpu", [f"model.path={SMOLLM2}", f"output_dir={folder}", rollout, grpo])
            steps = count(1)
            with closing(build_task(recipe)) as task:
                task.start(build_engine(recipe, "transformers"))

                def step() -> None:
                    task.train_step(next(steps), recipe.train.lr)

                return measure(step, options)

        server.seconds = statistics.median(timed_steps(0).seconds)
        result = timed_steps(staleness)
        server.shutdown()
    return Result(result.seconds, result.peak_bytes, metrics={"server ms": 1e3 * server.seconds})


class _SleepingServer(ThreadingHTTPServer):
    """Answers vLLM's routes. A completion is random tokens up to the limit, and takes `seconds`."""

    request_queue_size = 256
    seconds = 0.0

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignores the requests of the step ahead, which the trainer drops when it ends."""


class _Handler(BaseHTTPRequestHandler):
    server: _SleepingServer

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        reply: dict[str, Any] = {"data": [{"id": "base"}]}
        if self.path == "/v1/completions":
            time.sleep(self.server.seconds)
            tokens = np.random.default_rng(body["seed"]).integers(100, 10_000, body["max_tokens"]).tolist()
            logprobs = {"token_logprobs": [-10.0] * len(tokens)}
            reply = {"choices": [{"finish_reason": "length", "token_ids": tokens, "logprobs": logprobs}]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *_: Any) -> None:
        """Keeps the benchmark's table clean."""
