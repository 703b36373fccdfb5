"""Runs the real Python of Megatron-Bridge, megatron-core and Transformer Engine (TE) on CPU, over gloo.

An import hook rewrites those packages' uses of CUDA to use the CPU, and plain torch replaces TE's kernels. Nothing
on disk changes, and neither does torch: other code in the process still sees a machine without a GPU. This proves
logic, sharding and contracts. It says nothing about kernels, FP8, stream ordering or speed.
"""

import importlib
import importlib.util
import os
import sys
from typing import Any
from unittest import mock

from lora_bridge.cpu_runtime.location import INSTALL_COMMAND, te_source_folder
from lora_bridge.errors import UserError

__all__ = ["CPU_PROVIDER_SETTINGS", "cpu_runtime_enabled", "enable_cpu_runtime"]

CPU_PROVIDER_SETTINGS: dict[str, Any] = {
    "bias_activation_fusion": False,
    "cross_entropy_loss_fusion": False,
    "masked_softmax_fusion": False,
    "moe_permute_fusion": False,
    "moe_router_fusion": False,
    "persist_layer_norm": False,
}
"""Set these on a Bridge provider or a `TransformerConfig` to turn off the fused kernels that cannot run on CPU."""

_enabled = False


def cpu_runtime_enabled() -> bool:
    """Tells whether `enable_cpu_runtime` has run in this process."""
    return _enabled


def enable_cpu_runtime(*, on_gpu: bool = False) -> None:
    """Makes Megatron and TE run on CPU for the rest of this process. Call it before either is imported.

    It uses the first `transformer_engine` on `sys.path`, or else the copy from `lora_bridge.rehearsal.install`.
    With `on_gpu`, torch still replaces TE's kernels, but the packages' uses of CUDA stay as they are. That tries the
    Megatron engine on a GPU where TE is not installed.
    """
    global _enabled
    if _enabled:
        return
    _refuse_if_imported()
    _find_packages()

    from lora_bridge.cpu_runtime import extension, import_hook

    sys.modules.update(extension.stand_in_modules())
    import_hook.install(on_gpu)
    # With this variable TE loads no shared library. The submodule is named because the package swallows ImportError.
    with mock.patch.dict(os.environ, NVTE_PROJECT_BUILDING="1"):
        importlib.import_module("transformer_engine.pytorch")
    _enabled = True


def _refuse_if_imported() -> None:
    for package in ("transformer_engine", "megatron.core", "megatron.bridge"):
        if package in sys.modules:
            raise UserError(
                f"{package} was imported before the CPU runtime was enabled, so it is already set up for a GPU. "
                "Call enable_cpu_runtime() before anything imports Megatron or Transformer Engine."
            )


def _find_packages() -> None:
    missing = []
    if not (importlib.util.find_spec("megatron") and importlib.util.find_spec("megatron.core")):
        missing.append("megatron-core")
    te_on_path = importlib.util.find_spec("transformer_engine") is not None
    if not te_on_path and not (te_source_folder() / "transformer_engine").is_dir():
        missing.append("Transformer Engine's source")
    if missing:
        raise UserError(f"Running Megatron on CPU needs {' and '.join(missing)}. Run: {INSTALL_COMMAND}")
    if not te_on_path:
        sys.path.append(str(te_source_folder()))
