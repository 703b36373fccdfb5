"""Runs the experts' grouped GEMM on Transformer Engine's (TE's) grouped linear, always in the dtype of its inputs.

Shapes: T routed tokens; E experts; I input features; O output features.
"""

import sys
import warnings
from functools import cache
from importlib import import_module
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lora_bridge.adapters.grouped import GroupedGemm, TokenGroups
from lora_bridge.adapters.self_check import check_gemm, describe
from lora_bridge.errors import UserError
from lora_bridge.vendors.te_arguments import Arguments
from lora_bridge.vendors.te_contract import read_contract


def load_te_gemm(device: torch.device, dtype: torch.dtype) -> GroupedGemm:
    """Returns a grouped GEMM on TE that has been checked against the reference on this device and dtype.

    It calls TE's private function if this build's arguments are understood and the results match. Otherwise it warns,
    and goes through TE's public module.
    """
    grouped_linear = import_grouped_linear()
    if device.type == "cpu" and _kernels_are_compiled():
        # Only the public module checks this. The direct call would hand host memory to a GPU kernel.
        raise UserError("Transformer Engine's kernels need a GPU")
    try:
        arguments = installed_arguments()
        if arguments.unknown:
            reason = f"its _GroupedLinear takes {', '.join(arguments.unknown)}, for which no value is known"
        else:
            direct = DirectGemm(grouped_linear._GroupedLinear, arguments)
            check_gemm(direct, device, dtype)
            return direct
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a new TE must not end a run
        reason = f"calling its _GroupedLinear failed ({describe(error)})"
    public = PublicGemm(grouped_linear.GroupedLinear, reason)
    check_gemm(public, device, dtype)
    _warn_once(str(public))
    return public


def import_grouped_linear() -> ModuleType:
    """Imports TE's `grouped_linear` module. Raises a UserError that says whether TE is missing or broken."""
    try:
        # The top-level package swallows a failure of its PyTorch side, so that side is named.
        import_module("transformer_engine.pytorch")
        return import_module("transformer_engine.pytorch.module.grouped_linear")
    except Exception as error:  # a missing or mismatched shared library is an OSError, RuntimeError or AssertionError
        if isinstance(error, ModuleNotFoundError) and error.name == "transformer_engine":
            raise UserError("Transformer Engine is not installed") from error
        raise UserError(f"Transformer Engine fails to import ({describe(error)})") from error


@cache
def installed_arguments() -> Arguments:
    """Returns the argument builder for the TE build that is installed."""
    return Arguments(read_contract(import_grouped_linear()))


class _Gemm:
    """Prepares the inputs for either way of calling TE, and handles a batch with no tokens."""

    def __call__(self, x_TI: Tensor, weight_EOI: Tensor, groups: TokenGroups) -> Tensor:
        if not len(x_TI):
            return x_TI @ weight_EOI[0].T  # no kernel to launch; this still gives the weight a zero gradient
        # TE's kernels take bare pointers, and it does not look at a weight's strides.
        return self._multiply(x_TI.contiguous(), list(weight_EOI.contiguous().unbind()), groups.counts)

    def _multiply(self, x_TI: Tensor, weights: list[Tensor], counts: list[int]) -> Tensor:
        raise NotImplementedError


class DirectGemm(_Gemm):
    """Calls TE's private autograd function, which takes FP8 as an argument and so ignores an FP8 autocast."""

    def __init__(self, function: Any, arguments: Arguments) -> None:
        self._function = function
        self._arguments = arguments

    def _multiply(self, x_TI: Tensor, weights: list[Tensor], counts: list[int]) -> Tensor:
        arguments = self._arguments.for_call(x_TI, weights, counts)
        apply = self._function.apply
        result = apply(*arguments) if torch.is_grad_enabled() else self._function.forward(None, *arguments)
        return result if isinstance(result, Tensor) else result[0]  # newer builds add their FP8 workspaces


class PublicGemm(_Gemm):
    """Calls TE's public `GroupedLinear`, with our weights swapped in for each call.

    This is the fallback, and `reason` says why `DirectGemm` could not be used.
    """

    def __init__(self, layer_class: Any, reason: str) -> None:
        self._layer_class = layer_class
        self.reason = reason
        self._layers: dict[tuple[Any, ...], nn.Module] = {}
        te = import_module("transformer_engine.pytorch")
        self._fp8_autocast = getattr(te, "autocast", None) or te.fp8_autocast
        self._fp8_model_init = getattr(te, "quantized_model_init", None) or te.fp8_model_init

    def __str__(self) -> str:
        return f"Expert adapters use Transformer Engine's public GroupedLinear, because {self.reason}."

    def _multiply(self, x_TI: Tensor, weights: list[Tensor], counts: list[int]) -> Tensor:
        out_features, in_features = weights[0].shape
        layer = self._layer(len(weights), out_features, in_features, x_TI.dtype)
        parameters = {f"weight{expert}": weight for expert, weight in enumerate(weights)}
        with self._fp8_autocast(enabled=False), torch.autocast(x_TI.device.type, enabled=False):
            return torch.func.functional_call(layer, parameters, (x_TI, counts), tie_weights=False)

    def _layer(self, experts: int, out_features: int, in_features: int, dtype: torch.dtype) -> nn.Module:
        key = experts, out_features, in_features, dtype
        if key not in self._layers:
            # On the meta device nothing is allocated and no random number is drawn. Its empty biases are saved for
            # backward, which torch refuses if they were made in inference mode.
            with torch.inference_mode(False), self._fp8_model_init(enabled=False):
                options = {"bias": False, "params_dtype": dtype, "device": "meta"}
                self._layers[key] = self._layer_class(experts, in_features, out_features, **options)
        return self._layers[key]


def _kernels_are_compiled() -> bool:
    """Tells whether TE's real extension is loaded, and not the CPU runtime's Python replacement."""
    spec = getattr(sys.modules.get("transformer_engine_torch"), "__spec__", None)
    return spec is not None and isinstance(spec.loader, ExtensionFileLoader)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(f"{message} The results are the same. Please report this with `lora-bridge doctor`.", stacklevel=1)
