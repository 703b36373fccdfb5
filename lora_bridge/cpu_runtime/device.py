"""Imitates `torch.cuda` for Megatron and TE: there is one device, the CPU, and all work on it is already finished."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch


class _NoOp(contextlib.ContextDecorator):
    """Replaces a stream, event, device guard or profiler range. CPU work is synchronous, so they have nothing to do."""

    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> "_NoOp":
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def record_event(self, event: "_NoOp | None" = None) -> "_NoOp":
        return event or _NoOp()

    def query(self) -> bool:
        return True

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    def synchronize(self, *args: Any, **kwargs: Any) -> None:
        pass

    record = wait = wait_event = wait_stream = synchronize


class _DeviceRandom:
    """Imitates the GPU's random generator. Seeding, saving or restoring it leaves the CPU's generator as it was."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def manual_seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def initial_seed(self) -> int:
        return self._generator.initial_seed()

    def get_rng_state(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._generator.get_state()

    def set_rng_state(self, new_state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        self._generator.set_state(new_state)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes random operations in the block draw from this generator.

        CPU operators use only torch's default generator, so this one's state is swapped into it for the block.
        """
        own = self._generator
        default = torch.default_generator
        if own is default:
            yield
            return
        cpu_state = default.get_state()
        self._generator = default.set_state(own.get_state())
        try:
            yield
        finally:
            self._generator = own.set_state(default.get_state())
            default.set_state(cpu_state)


class _Cuda(SimpleNamespace):
    """Falls back to the real `torch.cuda` for every name that is not set on it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)


def _returning(value: Any) -> Any:
    return lambda *args, **kwargs: value


random = _DeviceRandom()

# Capability 8.0 has bf16 and no FP8, so TE chooses its plainest paths.
_PROPERTIES = SimpleNamespace(name="cpu", major=8, minor=0, multi_processor_count=1, total_memory=1 << 34)

cuda = _Cuda(
    is_available=_returning(True),
    is_bf16_supported=_returning(True),
    is_current_stream_capturing=_returning(False),
    device_count=_returning(1),
    current_device=_returning(torch.device("cpu")),
    get_device_capability=_returning((_PROPERTIES.major, _PROPERTIES.minor)),
    get_device_name=_returning(_PROPERTIES.name),
    get_device_properties=_returning(_PROPERTIES),
    **dict.fromkeys(("empty_cache", "set_device", "set_stream", "synchronize"), _returning(None)),
    **dict.fromkeys(("current_stream", "default_stream"), _returning(_NoOp())),
    **dict.fromkeys(("Event", "Stream", "device", "stream"), _NoOp),
    nvtx=SimpleNamespace(range=_NoOp, range_push=_returning(0), range_pop=_returning(0)),
    random=random,
    manual_seed=random.manual_seed,
    initial_seed=random.initial_seed,
    get_rng_state=random.get_rng_state,
    set_rng_state=random.set_rng_state,
    BFloat16Tensor=torch.BFloat16Tensor,
    FloatTensor=torch.FloatTensor,
    HalfTensor=torch.HalfTensor,
)
