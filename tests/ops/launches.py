"""Intercepting Triton's launches, and compiling them for a chip that is not here."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import KernelInterface, create_function_from_signature


@dataclass
class Launch:
    kernel: KernelInterface
    grid: tuple
    args: tuple
    kwargs: dict

    def __call__(self):
        self.kernel.run(*self.args, grid=self.grid, warmup=False, **self.kwargs)

    def source_for(self, target: GPUTarget):
        """The source and options that the JIT would compile, with the alignments that it infers from the arguments."""
        kernel, backend = self.kernel, triton.compiler.make_backend(target)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *description = kernel._pack_args(backend, self.kwargs, *bind(*self.args, **self.kwargs))
        return triton.compiler.ASTSource(kernel, *description), options.__dict__


@contextmanager
def intercepted_launches(handle):
    """Gives every launch to `handle`, and runs none."""

    def subscript(kernel, grid):
        return lambda *args, **kwargs: handle(Launch(kernel, grid, args, kwargs))

    with mock.patch.object(KernelInterface, "__getitem__", subscript):
        yield
