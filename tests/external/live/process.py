"""Starts vLLM's or SGLang's own server on the CPU and on loopback, from a command line as lora_bridge prints it."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from lora_bridge.errors import UserError
from lora_bridge.rehearsal.miniature import byte_tokenizer
from lora_bridge.rollouts.connection import MODELS_ROUTE, Connection, UnreachableError
from lora_bridge.trainer.run import run_recipe
from tests.external.server_packages import HTTP_IMPORTS, server_environment
from tests.support.ranks import ROOT
from tests.tiny_models import FAMILIES, VOCABULARY, tiny_model

CONTEXT_LENGTH = 256
_SHARED_VARIABLES = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # With it, vLLM keeps Triton although it finds no driver.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # vLLM's worker lives in its engine's process.
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
# For each server: the program in a printed command, and the flags that follow the printed ones to fit it to a CPU.
_PROGRAMS = {"vllm": "vllm serve", "sglang": "python -m sglang.launch_server"}
_CPU_FLAGS = {
    "vllm": (
        f"--dtype float32 --max-model-len {CONTEXT_LENGTH} --block-size 32 --kv-cache-memory-bytes 50000000 "
        """--enforce-eager --compilation-config '{"custom_ops": ["none"]}'"""
    ),
    "sglang": (
        f"--dtype float32 --context-length {CONTEXT_LENGTH} --max-total-tokens 4096 --device cpu "
        "--attention-backend torch_native --grammar-backend none --disable-overlap-schedule --skip-server-warmup "
        "--watchdog-timeout 3000"
    ),
}
_LONGEST_START_SECONDS = 900


def save_servable_model(folder: Path, family: str, **generation_config) -> Path:
    """Saves a tiny model whose heads are wide enough for the servers, with many stop tokens so that lengths differ."""
    sizes = {"head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    if "moe_intermediate_size" in FAMILIES[family]:
        sizes["moe_intermediate_size"] = 64  # On a CPU, SGLang pads other widths, and then refuses the adapter.
    model = tiny_model(family, **sizes)
    model.generation_config.update(eos_token_id=list(range(11, VOCABULARY, 12)), **generation_config)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def unused_url() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


def printed_command(recipe) -> str:
    """Returns the serve command that a run of `recipe` prints when it finds no server."""
    impatient = recipe.model_copy(update={"rollout": recipe.rollout.model_copy(update={"retries": 0})})
    with pytest.raises(UserError, match="This command starts a server") as refusal:
        run_recipe(impatient)
    return str(refusal.value).splitlines()[-1]


@contextmanager
def live_server(backend: str, command: str, url: str, log: Path) -> Iterator[subprocess.Popen]:
    """Has a shell run `command` with our launcher as its program, from when it answers at `url` to the block's end."""
    variables, program, arguments = command.partition(_PROGRAMS[backend])
    assert program, f"{command} does not start {backend}"
    launcher = shlex.join([sys.executable, "-m", f"tests.external.live.{backend}_launcher"])
    with log.open("w") as output:
        process = subprocess.Popen(
            ["sh", "-c", f"exec env {variables} {launcher} {arguments} {_CPU_FLAGS[backend]}"],
            env=os.environ | server_environment(backend, HTTP_IMPORTS) | _SHARED_VARIABLES,
            cwd=ROOT,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        _wait_until_it_answers(process, url, log)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # The group has the server's other processes too.
        process.wait()


def _wait_until_it_answers(process: subprocess.Popen, url: str, log: Path) -> None:
    connection = Connection(url, "VLLM_API_KEY", timeout=10, retries=0)
    deadline = time.monotonic() + _LONGEST_START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(UnreachableError):
            connection.request(MODELS_ROUTE)
            return
        time.sleep(0.5)
    raise RuntimeError(f"The server did not start. Its log ends:\n{log.read_text()[-6000:]}")
