"""The facts that `lora-bridge doctor` reports, as data that JSON can hold."""

import contextlib
import platform
from collections.abc import Iterator
from dataclasses import asdict
from importlib import import_module, metadata
from typing import Any

import torch

from lora_bridge.adapters.self_check import describe
from lora_bridge.errors import UserError
from lora_bridge.ops.backends import choose_backend, try_every_backend
from lora_bridge.ops.registry import FAST_PATHS
from lora_bridge.vendors.rocm import install_rocm_fallback
from lora_bridge.vendors.te_gemm import PublicGemm, import_grouped_linear, installed_arguments

_PACKAGES = (
    "lora-bridge",
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "megatron-core",
    "megatron-bridge",
    "transformer-engine",
    "triton",
    "torch-npu",
    "mindspeed",
)
# Importing these registers every fast path.
_FAST_PATH_MODULES = ("engines.huggingface.engine", "quant.mxfp4", "quant.methods")
_DTYPES = ("bfloat16", "float16", "float32")


def training_device() -> torch.device:
    """Returns this machine's accelerator, or else the CPU. Apple's GPU counts as none: Megatron cannot use it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return torch.device("cpu") if accelerator is None or accelerator.type == "mps" else accelerator


def diagnose(device: torch.device) -> dict[str, Any]:
    return {
        "platform": _platform(device),
        "versions": installed_versions(),
        "transformer_engine": _transformer_engine(),
        "backends": {name: _backends(device, getattr(torch, name)) for name in _DTYPES},
        "fast_paths": dict(fast_path_checks(device)),
        "fallbacks": _fallbacks(device),
    }


def _platform(device: torch.device) -> dict[str, Any]:
    module = torch.get_device_module(device)
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "device": device.type,
        "device_name": module.get_device_name() if hasattr(module, "get_device_name") else platform.machine(),
        "device_count": module.device_count(),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
    }


def installed_versions() -> dict[str, str | None]:
    return {package: _version(package) for package in _PACKAGES}


def _version(package: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _transformer_engine() -> dict[str, Any]:
    try:
        import_grouped_linear()
        arguments = installed_arguments()
    except UserError as error:
        return {"problem": str(error), "contract": None}
    except Exception as error:  # an unforeseen build is just what this report is for
        return {"problem": f"its contract cannot be read ({describe(error)})", "contract": None}
    contract = arguments.contract
    return {
        "problem": None,
        "contract": {
            "parameters": list(contract.parameters),
            "bundle": contract.bundle,
            "fields": list(contract.fields),
            "read_from": contract.read_from,
            "splits": "tensor" if contract.splits_are_tensor else "list",
            "defaulted": {name: repr(value) for name, value in arguments.defaulted.items()},
            "unknown": list(arguments.unknown),
        },
    }


def _backends(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    checks = {name: asdict(trial.outcome) for name, trial in try_every_backend(device, dtype).items()}
    try:
        name, reasons = choose_backend("auto", device, dtype)
    except UserError as error:
        return {"auto": None, "reasons": [str(error)], "self_checks": checks}
    return {"auto": name, "reasons": list(reasons), "self_checks": checks}


def fast_path_checks(device: torch.device) -> Iterator[tuple[str, dict[str, Any]]]:
    """Checks each registered fast path in bf16, which is what recipes train in, and yields its name and outcome."""
    for module in _FAST_PATH_MODULES:
        import_module(f"lora_bridge.{module}")
    deferred = {"result": "deferred", "problem": "it is checked against the model, when a run starts"}
    for name, path in sorted(FAST_PATHS.items()):
        outcome = path.report(device, torch.bfloat16)
        yield name, deferred if outcome is None else asdict(outcome)


def _fallbacks(device: torch.device) -> list[str]:
    trials = [trial for name in _DTYPES for trial in try_every_backend(device, getattr(torch, name)).values()]
    fallbacks = sorted({str(trial.gemm) for trial in trials if isinstance(trial.gemm, PublicGemm)})
    if install_rocm_fallback():
        fallbacks.append("Bias gradients that hipBLASLt cannot fuse are summed apart, in fp32.")
    return fallbacks
