"""Rewrites Megatron's and TE's modules for the CPU as they are imported, and leaves every other package alone."""

import gc
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from lora_bridge.cpu_runtime import bytecode_cache, collectives, device, retarget
from lora_bridge.cpu_runtime.missing import refuse_other_names
from lora_bridge.cpu_runtime.replacements import FOR_THE_CPU, FOR_THE_KERNELS

_RETARGETED = ("megatron", "transformer_engine")

# The objects that these large packages create last as long as the process, so garbage collection can skip them.
_FREEZE_GC_AFTER = ("megatron.bridge", "megatron.core", "transformer_engine.pytorch")

# GPU kernels written in Python. They import triton or onnx, which a CPU machine need not have.
_LOADED_EMPTY = (
    "transformer_engine.common.triton",
    "transformer_engine.pytorch.onnx_extensions",
    "transformer_engine.pytorch.triton",
)


def install(on_gpu: bool) -> None:
    sys.meta_path.insert(0, _Finder(_KernelReplacingLoader if on_gpu else _RetargetingLoader))


def _eager(function: Callable[..., Any] | None = None, **options: Any) -> Callable[..., Any]:
    """Replaces `torch.compile` and `torch.jit.script` with a no-op, since compiling takes longer than a rehearsal."""
    return _eager if function is None else function


_STAND_INS = SimpleNamespace(
    cuda=device.cuda, eager=_eager, all_gather=collectives.all_gather, batch_isend_irecv=collectives.batch_isend_irecv
)


def _within(name: str, packages: Sequence[str]) -> bool:
    return any(name == package or name.startswith(package + ".") for package in packages)


class _Finder(MetaPathFinder):
    def __init__(self, loader: type[SourceFileLoader]) -> None:
        self._loader = loader

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not _within(name, _RETARGETED):
            return None
        if name == "transformer_engine.jax":
            raise ModuleNotFoundError("The CPU runtime covers only TE's PyTorch side.", name=name)
        if _within(name, _LOADED_EMPTY):
            return ModuleSpec(name, _EmptyLoader(), is_package=True)
        spec = self._find_elsewhere(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = self._loader(name, spec.loader.path)
        return spec

    def _find_elsewhere(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """Asks all the other finders for the module, since `PathFinder` alone would miss an editable install."""
        finders: list[Any] = [PathFinder, *(finder for finder in sys.meta_path if finder not in (self, PathFinder))]
        return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)


class _EmptyLoader(Loader):
    """Loads a module without running its source. Every name in it is a placeholder that raises when called."""

    def exec_module(self, module: ModuleType) -> None:
        refuse_other_names(module)


class _KernelReplacingLoader(SourceFileLoader):
    """Loads a module as it is, then applies its entry in `FOR_THE_KERNELS`, if any."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if replace := FOR_THE_KERNELS.get(module.__name__):
            replace(module)


class _RetargetingLoader(_KernelReplacingLoader):
    """Loads a module with its source rewritten for the CPU, then also applies its entry in `FOR_THE_CPU`, if any."""

    def get_code(self, fullname: str) -> CodeType | None:
        source = self.get_data(self.path)
        if not retarget.needs_retargeting(source):
            return super().get_code(fullname)
        # TE asserts `.is_cuda`. Megatron uses it to choose between a Triton kernel and plain torch.
        return bytecode_cache.retargeted_code(source, self.path, claim_cuda=fullname.startswith("transformer_engine"))

    def exec_module(self, module: ModuleType) -> None:
        setattr(module, retarget.STAND_INS, _STAND_INS)
        collecting = gc.isenabled()
        gc.disable()  # these imports make millions of lasting objects, which the collector would scan again and again
        try:
            super().exec_module(module)
        finally:
            if collecting:
                gc.enable()
        if module.__name__ in _FREEZE_GC_AFTER:
            gc.freeze()
        if replace := FOR_THE_CPU.get(module.__name__):
            replace(module)
