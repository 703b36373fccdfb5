"""The grouped GEMM with frozen base weights, which are too large to pad, cast or copy as a whole.

Shapes: T routed tokens, sorted by expert; E experts; I input features; O output features.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lora_bridge.adapters.grouped import ALIGNMENT, LowRank, TokenGroups, loop_gemm, torch_gemm
from lora_bridge.adapters.precision import matmul_dtype
from lora_bridge.adapters.self_check import compare_with_reference
from lora_bridge.ops.kernels import rows_per_tile
from lora_bridge.ops.registry import FastPath, nvidia_capability

# Where the host loops over the experts, it unpacks this many elements at a time: on a CPU, one real expert, so that
# an idle one is never unpacked.
_UNPACKED_ELEMENTS = {"cpu": 2**20, "other": 2**27}
# With up to this many rows an expert, as in decoding, the time goes into reading weights, and our kernel reads least.
_FEW_ROWS = 64

# The index of the fastest method, for each kind and size of GEMM that has been timed.
_fastest: dict[Hashable, int] = {}


class PackedStack(nn.Module, ABC):
    """Expert weights of `shape` [E, O, I], stored in fewer bits. They stand for values of `dtype`."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.dtype = shape, dtype

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    @abstractmethod
    def unpack(self, experts: slice, dtype: torch.dtype) -> Tensor:
        """Returns these experts' values."""

    @abstractmethod
    def kernel(self, dtype: torch.dtype, tile: int, transposed: bool) -> Callable[..., Tensor] | None:
        """Returns a GEMM of (x, offsets, low rank) that reads the packed form, if it works here with `tile` rows."""


def frozen_gemm(x_TI: Tensor, weight_EOI: Tensor | PackedStack, groups: TokenGroups) -> Tensor:
    """Multiplies each expert's rows by its weight. Backward keeps no input, and no unpacked weight."""
    if isinstance(weight_EOI, Tensor):
        if weight_EOI.requires_grad:  # the user has unfrozen it
            return loop_gemm(x_TI.to(weight_EOI.dtype), weight_EOI, groups)
        if x_TI.is_cuda and weight_EOI.dtype == torch.bfloat16:
            x_TI = x_TI.bfloat16()  # under autocast a norm hands on fp32
    return _FrozenGemm.apply(x_TI, weight_EOI, groups)


def decode_kernel(x_TI: Tensor, weight_EOI: Tensor | PackedStack) -> Callable[[Tensor, Tensor, LowRank], Tensor] | None:
    """Returns the kernel that also applies an adapter's B, if this is inference on few rows and it works here."""
    if torch.is_grad_enabled() or len(x_TI) > _FEW_ROWS * weight_EOI.shape[0]:
        return None
    return _kernel(x_TI, weight_EOI, transposed=False)


class _FrozenGemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TI: Tensor, weight_EOI: Tensor | PackedStack, groups: TokenGroups) -> Tensor:
        ctx.stack, ctx.groups = weight_EOI if isinstance(weight_EOI, PackedStack) else None, groups
        ctx.save_for_backward(weight_EOI if isinstance(weight_EOI, Tensor) else None)
        return _multiply(x_TI, weight_EOI, groups, transposed=False)

    @staticmethod
    def backward(ctx: Any, grad_TO: Tensor) -> tuple[Tensor, None, None]:
        weight_EOI = ctx.saved_tensors[0] if ctx.stack is None else ctx.stack
        return _multiply(grad_TO.contiguous(), weight_EOI, ctx.groups, transposed=True), None, None


def _multiply(x_TI: Tensor, weight: Tensor | PackedStack, groups: TokenGroups, transposed: bool) -> Tensor:
    """Runs the frozen grouped GEMM, with our kernel for few rows and otherwise with the fastest method.

    The methods are timed the first time that a size is seen.
    """
    methods: list[Callable[[], Tensor]] = []
    if kernel := _kernel(x_TI, weight, transposed):
        methods.append(partial(kernel, x_TI, groups.offsets_E, None))
    if isinstance(weight, PackedStack):
        methods.append(partial(_unpack_first, x_TI, weight, groups, transposed))
    elif _has_grouped_mm(x_TI, weight):
        methods.append(partial(torch_gemm, x_TI, weight.mT if transposed else weight, groups))
    elif not methods or weight.dtype == torch.float32:  # our kernel has no tensor cores in fp32
        methods.append(partial(_expert_by_expert, x_TI, weight if transposed else weight.mT, groups))

    if len(methods) == 1 or len(x_TI) <= _FEW_ROWS * weight.shape[0] or torch.are_deterministic_algorithms_enabled():
        return methods[0]()
    size = (type(weight), weight.shape, transposed, x_TI.device, x_TI.dtype, len(x_TI).bit_length(), len(methods))
    if size not in _fastest:
        _fastest[size] = min(range(len(methods)), key=lambda index: _seconds(methods[index], x_TI.device))
    return methods[_fastest[size]]()


def _kernel(x_TI: Tensor, weight: Tensor | PackedStack, transposed: bool) -> Callable[..., Tensor] | None:
    """Returns our kernel for this GEMM, if it works. Each tile size is compiled, and so checked, on its own."""
    tile = rows_per_tile(len(x_TI), weight.shape[0], x_TI.dtype)
    if isinstance(weight, PackedStack):
        return weight.kernel(x_TI.dtype, tile, transposed)
    weight_EOI = weight.mT if transposed else weight
    if x_TI.dtype != weight.dtype or not FROZEN_GEMM.works(x_TI.device, x_TI.dtype, tile, weight_EOI.stride(2) != 1):
        return None
    from lora_bridge.ops.kernels.frozen import plain_gemm

    return partial(plain_gemm, weight_EOI)


def _seconds(method: Callable[[], Tensor], device: torch.device) -> float:
    """Returns the best time of three calls, since the first may compile, or infinity if memory runs out."""
    best = torch.inf
    for _ in range(3):
        _wait_for(device)
        start = time.perf_counter()
        try:
            method()
        except torch.OutOfMemoryError:
            return torch.inf
        _wait_for(device)
        best = min(best, time.perf_counter() - start)
    return best


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _has_grouped_mm(x_TI: Tensor, weight_EOI: Tensor) -> bool:
    """Whether torch's `grouped_mm` is one launch here. Anywhere else it loops over the experts on the host."""
    is_aligned = not any(size % ALIGNMENT for size in weight_EOI.shape[1:])
    return is_aligned and x_TI.dtype == weight_EOI.dtype == torch.bfloat16 and _is_hopper_or_blackwell(x_TI.device)


@cache
def _is_hopper_or_blackwell(device: torch.device) -> bool:
    capability = nvidia_capability(device)
    return capability is not None and capability[0] in (9, 10)


def _expert_by_expert(x_TI: Tensor, weight_EIO: Tensor, groups: TokenGroups) -> Tensor:
    dtype = matmul_dtype(x_TI.device, torch.promote_types(x_TI.dtype, weight_EIO.dtype))
    y_TO = x_TI.new_empty(len(x_TI), weight_EIO.shape[2], dtype=dtype)
    # One buffer for the cast of every expert: allocating each anew costs more than the cast.
    widened_IO = None if weight_EIO.dtype == dtype else torch.empty_like(weight_EIO[0], dtype=dtype)
    inputs, results = x_TI.to(dtype).split(groups.counts), y_TO.split(groups.counts)
    for rows, result, weight_IO in zip(inputs, results, weight_EIO, strict=True):
        if len(rows):
            torch.mm(rows, weight_IO if widened_IO is None else widened_IO.copy_(weight_IO), out=result)
    return y_TO.to(x_TI.dtype)


def _unpack_first(x_TI: Tensor, stack: PackedStack, groups: TokenGroups, transposed: bool) -> Tensor:
    """Unpacks the experts' weights, and then multiplies by them.

    It unpacks the whole stack if our kernel, which needs no row counts on the host, works here. Otherwise it goes a few
    experts at a time.
    """
    tile = rows_per_tile(len(x_TI), stack.shape[0], x_TI.dtype)
    if FROZEN_GEMM.works(x_TI.device, x_TI.dtype, tile, transposed):
        return _multiply(x_TI, stack.unpack(slice(None), x_TI.dtype), groups, transposed)
    dtype = matmul_dtype(x_TI.device, x_TI.dtype)
    num_experts, *features = stack.shape
    at_once = max(1, _UNPACKED_ELEMENTS["cpu" if x_TI.is_cpu else "other"] // (features[0] * features[1]))
    results, start = [x_TI.new_empty(0, features[transposed])], 0
    for first in range(0, num_experts, at_once):
        experts = slice(first, first + at_once)
        counts = groups.counts[experts]
        if rows := sum(counts):
            few = TokenGroups.from_counts(counts, x_TI.device)
            results.append(_multiply(x_TI[start : start + rows], stack.unpack(experts, dtype), few, transposed))
            start += rows
    return torch.cat(results)


def check_kernel(kernel: Callable[..., Tensor], weight_EOI: Tensor, tile: int) -> None:
    """Raises unless `kernel` multiplies by this weight of three experts in tiles of `tile` rows, with and without B."""
    device, dtype = weight_EOI.device, weight_EOI.dtype
    _, out_features, in_features = weight_EOI.shape

    def reference(x_TI: Tensor, offsets_E: Tensor, low_rank: LowRank | None) -> Tensor:
        groups = TokenGroups(offsets_E)
        y_TO = loop_gemm(x_TI.float(), weight_EOI.float(), groups)
        if low_rank is None:
            return y_TO
        return y_TO + low_rank.scale * loop_gemm(low_rank.hidden_TR.float(), low_rank.b_EOR, groups)

    def run(function: Callable[..., Tensor], draw: Callable[..., Tensor]) -> Tensor:
        counts = (tile + 3, 0, tile // 2 - 3)
        offsets_E = TokenGroups.from_counts(counts, device).offsets_E
        x_TI = draw(sum(counts), in_features).detach().to(dtype)
        low_rank = LowRank(draw(len(x_TI), 8).detach().to(dtype), draw(3, out_features, 8).detach(), 3.0)
        return torch.cat([function(x_TI, offsets_E, low_rank), function(x_TI, offsets_E, None)])

    compare_with_reference(partial(run, kernel), partial(run, reference), device, dtype)


def _check_plain_weights(device: torch.device, dtype: torch.dtype, tile: int = 32, transposed: bool = False) -> None:
    from lora_bridge.ops.kernels.frozen import plain_gemm

    generator = torch.Generator().manual_seed(0)
    weight_EOI = torch.randn(3, 160, 96, generator=generator, device="cpu").to(device, dtype)
    weight_EOI = weight_EOI.mT if transposed else weight_EOI
    check_kernel(partial(plain_gemm, weight_EOI), weight_EOI, tile)


FROZEN_GEMM = FastPath("frozen experts' grouped GEMM", _check_plain_weights)
