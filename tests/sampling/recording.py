"""A CUDA graph for a CPU: one step's operators and buffers are recorded, then replayed with no model code.

As in a real graph, every operator reads and writes the very tensors that it did when it was recorded, and every Python
number is frozen. What a capture would refuse is refused here too.
"""

from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.num_replays = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("the step reads a value on the host")
        if function is torch.ops.aten.lift_fresh.default and args[0].dim():
            raise RuntimeError("the step copies a tensor from the host")
        run = partial(function, *args, **(kwargs or {}))
        result = run()
        inputs = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        outputs = [x for x in tree_leaves(result) if torch.is_tensor(x)]
        if function._schema.is_mutable:
            self.operations.append(run)
        elif "empty" not in function.__name__ and any(x.untyped_storage().data_ptr() not in inputs for x in outputs):
            self.operations.append(partial(_run_into, run, outputs))
        return result

    def launch(self, launch):
        self.operations.append(launch)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            launch()

    def __call__(self):
        self.num_replays += 1
        for operation in self.operations:
            operation()


def _run_into(run, outputs):
    for output, new in zip(outputs, filter(torch.is_tensor, tree_leaves(run())), strict=True):
        assert output.shape == new.shape, f"{run.func} changed its shape from {output.shape} to {new.shape}"
        output.copy_(new)


class _NoHostReads(TorchFunctionMode):
    """On a CPU these reads need no operator, so the recording would not see them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("tolist", "numpy", "cpu", "__array__"):
            raise RuntimeError("the step reads a value on the host")
        return function(*args, **(kwargs or {}))


def record(step):
    step()  # the warm-up
    recording, launches = Recording(), nullcontext()
    if find_spec("triton"):
        from tests.ops.launches import intercepted_launches

        launches = intercepted_launches(recording.launch)
    with launches, _NoHostReads(), recording:
        step()
    return recording


def record_in_place_of_graphs(monkeypatch, record=record):
    """Makes new samplers capture by `record` on any device. Returns a list that gets each recording."""
    from lora_bridge.sampling import graphs

    recordings = []

    def capture(step, device):
        recordings.append(record(step))
        return recordings[-1]

    monkeypatch.setattr(graphs.CUDA_GRAPHS, "unsupported_reason", lambda device: None)
    monkeypatch.setattr(graphs.CUDA_GRAPHS, "_warned", set())
    monkeypatch.setattr(graphs, "capture_graph", capture)
    return recordings
