"""Joins the processes of a launch into a process group, in the way that an engine needs."""

import atexit
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
import torch.distributed as dist
from accelerate import PartialState

from lora_bridge.cpu_runtime import enable_cpu_runtime

EngineName = Literal["transformers", "megatron"]


def process_device() -> torch.device:
    """Returns this process's device. The first call joins the other processes of a torchrun launch."""
    return PartialState(cpu=not torch.accelerator.is_available()).device


@contextmanager
def join_processes(engine: EngineName) -> Iterator[None]:
    """Joins the launch's processes for the length of a program, and ends the group once all have left the block."""
    _start(engine)
    yield
    if dist.is_initialized():
        on_cpu = process_device().type == "cpu"
        dist.barrier(device_ids=None if on_cpu else [torch.accelerator.current_device_index()])
    _destroy_group()


def join_until_exit(engine: EngineName) -> None:
    """Joins the launch's processes from a user's program. The group stays, since workers cannot join a second time."""
    if not dist.is_initialized():
        atexit.register(_destroy_group)
    _start(engine)


def _start(engine: EngineName) -> None:
    """Sets this process up for `engine`, and joins the others unless it has already."""
    if engine == "transformers":
        process_device()
        return
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron orders its overlapped collectives by this.
    _quieten_megatron()
    device = process_device()
    if device.type == "cpu":
        enable_cpu_runtime()
    if not dist.is_initialized():  # Megatron needs a process group even for one process.
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def _destroy_group() -> None:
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
