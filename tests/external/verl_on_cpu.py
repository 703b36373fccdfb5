"""Lets verl's real worker run on a CPU. It imports verl, which loads our plugin by its entry point."""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import verl
from hydra import compose, initialize_config_dir
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


class _CpuPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = SimpleNamespace(
        **dict.fromkeys(
            ("empty_cache", "max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved"),
            lambda *args: 0,
        ),
        device_count=lambda: 0,
        get_device_name=lambda: "CPU",
        is_available=lambda: False,
        mem_get_info=lambda: (0, 0),
        synchronize=lambda: None,
    )

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, msg):
        return contextlib.nullcontext()


set_platform(_CpuPlatform())
os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # the name under which its Megatron engine is registered


def configuration(overrides):
    """Reads verl's own YAML with command-line overrides, as `verl.trainer.main_ppo` does."""
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
        return compose("ppo_trainer", overrides)


def in_float32():
    """Makes verl use fp32. It offers only half precision, in which a wrong row could pass for rounding."""
    return mock.patch("verl.utils.torch_dtypes.PrecisionType.to_dtype", return_value=torch.float32)


def without_pinning():
    empty = torch.empty
    return mock.patch.object(torch, "empty", lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs))
