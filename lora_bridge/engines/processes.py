"""Joins the processes of a launch into a process group, in the way that an engine needs."""

import atexit
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Literal

import torch
import torch.distributed as dist
from accelerate import PartialState

from lora_bridge.cpu_runtime import enable_cpu_runtime
from lora_bridge.distributed import DEFAULT_TIMEOUT
from lora_bridge.engines.megatron.settings import set_environment
from lora_bridge.errors import UserError
from lora_bridge.heartbeat import start_heartbeat, stop_heartbeat

EngineName = Literal["transformers", "megatron"]

# gloo raises a plain RuntimeError, which names its own source file or says one of these.
_GLOO_SYMPTOMS = ("gloo/transport", "gloo connectfullmesh", "timeout caused pair closure")


def process_device(timeout: timedelta | None = None) -> torch.device:
    """Returns this process's device. The first call joins the other processes of a torchrun launch."""
    return PartialState(cpu=not torch.accelerator.is_available(), timeout=timeout).device


@contextmanager
def join_processes(engine: EngineName, timeout: float = DEFAULT_TIMEOUT) -> Iterator[None]:
    """Joins the launch's processes for the length of a program, and ends the group once all have left the block."""
    with explain_lost_ranks(timeout):
        _start(engine, timedelta(seconds=timeout))
        yield
        if dist.is_initialized():
            on_cpu = process_device().type == "cpu"
            dist.barrier(device_ids=None if on_cpu else [torch.accelerator.current_device_index()])
    _destroy_group()


def join_until_exit(engine: EngineName, timeout: float = DEFAULT_TIMEOUT) -> None:
    """Joins the launch's processes from a user's program. The group stays, since workers cannot join a second time."""
    if not dist.is_initialized():
        atexit.register(_destroy_group)
    with explain_lost_ranks(timeout):
        _start(engine, timedelta(seconds=timeout))


@contextmanager
def explain_lost_ranks(timeout: float) -> Iterator[None]:
    """Turns a failure of communication in the block into a UserError that says what to do next."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and not any(text in str(error).lower() for text in _GLOO_SYMPTOMS):
            raise
        raise UserError(
            "This process cannot reach another one of the run. That one has ended (see its output), is cut off, or "
            f"took more than parallel.timeout={timeout:g} seconds. The same command continues from the newest "
            f"checkpoint. If the processes never met, see docs/cluster.md.\n{type(error).__name__}: {error}"
        ) from None


def _start(engine: EngineName, timeout: timedelta) -> None:
    """Sets this process up for `engine`, and joins the others unless it has already."""
    if engine == "megatron":
        set_environment()
    device = process_device(timeout)
    if engine == "megatron":
        _quieten_megatron()
        if device.type == "cpu":
            enable_cpu_runtime()
        if not dist.is_initialized():  # Megatron needs a process group even for one process.
            backend = dist.get_default_backend_for_device(device)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    if dist.is_initialized() and dist.get_world_size() > 1:
        start_heartbeat(timeout)


def _destroy_group() -> None:
    stop_heartbeat()
    if dist.is_initialized():
        dist.destroy_process_group()


def _quieten_megatron() -> None:
    """Hides the set-up notes that every rank would print, and deprecations that only Megatron can act on."""
    warnings.filterwarnings(
        "ignore", message="(?is).*(deprecated|experimental)", module=r"megatron\.|torch\.distributed"
    )
    logging.getLogger("megatron").setLevel(logging.WARNING)
    noisy = ("megatron.core.models.gpt.gpt_model", "megatron.core.distributed.distributed_data_parallel")
    for name in (*noisy, "torch.utils.cpp_extension"):
        logging.getLogger(name).addFilter(_is_above_warning)


def _is_above_warning(record: logging.LogRecord) -> bool:
    return record.levelno > logging.WARNING
