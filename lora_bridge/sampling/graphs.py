"""Capturing a decode step as a CUDA graph, and deciding whether to trust it."""

from collections.abc import Callable, Hashable
from functools import cache

import torch

from lora_bridge.ops.registry import FastPath

Step = Callable[[], None]

CUDA_GRAPHS = FastPath(
    "CUDA graphs",
    unsupported_reason=lambda device: None if device.type == "cuda" else "they need a GPU",
    fallback="decoding is eager",
)


class GraphCapture:
    """Captures steps for one sampler. It stops for good once one fails, or differs from the eager step."""

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.enabled = enabled and CUDA_GRAPHS.unsupported_reason(device) is None
        self._device = device
        self._verified: set[Hashable] = set()

    def turn_off(self, reason: str) -> None:
        """Gives up on graphs, with the usual warning if they were on."""
        if self.enabled:
            self.enabled = False
            CUDA_GRAPHS.warn(reason)

    def capture(self, step: Step, kind: Hashable, verify: Callable[[Step], None]) -> Step | None:
        """Returns the replay of `step`, or None. `verify` gets the first replay of each `kind`, and may raise."""
        replays = []

        def check() -> None:
            replays.append(capture_graph(step, self._device))
            if kind not in self._verified:
                verify(replays[0])
                self._verified.add(kind)

        self.enabled = CUDA_GRAPHS.accepts(self._device, check)
        return replays[0] if self.enabled else None


def capture_graph(step: Step, device: torch.device) -> Step:
    """Runs `step` twice to warm up, records it, and returns the replay. Raises if the step waits for the host."""
    step()  # compiles the kernels and runs their self-checks, neither of which can happen during a capture
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        # A host read is found here, as a plain exception. Within a capture it would leave the stream unusable.
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
            stream.synchronize()
        # NCCL's watchdog thread goes on calling CUDA, which the default mode would take for an error.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    return graph.replay


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the one stream that all captures use, since cuBLAS keeps a workspace for each stream that it sees."""
    return torch.cuda.Stream(device)
