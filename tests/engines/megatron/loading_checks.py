"""Runs on every rank: loads a checkpoint into Megatron, and reports what that took and what it gave."""

import weakref
from pathlib import Path
from unittest import mock

import torch
from megatron.bridge import AutoBridge
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformer_engine.pytorch.cpp_extensions.gemm import get_cublas_workspace

from lora_bridge.engines.megatron import weights
from lora_bridge.engines.megatron.loading import load_chunks
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.engines.protocol import EngineSettings, ModelSource
from lora_bridge.errors import UserError


class PeakBytes(TorchDispatchMode):
    """Counts the most bytes that were alive at once, in storages that any operator made. Mapped files are left out."""

    def __init__(self):
        super().__init__()
        self.alive = {}
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()).resizable():
                if id(storage) not in self.alive:
                    weakref.finalize(storage, self.alive.pop, id(storage))
                self.alive[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def load(path, dtype=torch.float32, **layout):
    return load_chunks(ModelSource(str(path), dtype), EngineSettings(), MegatronSettings(**layout))


def measure(folder, *, with_bridges_loop=False, **layout):
    """Returns the bytes of this rank's parameters, its peak while loading, and the bytes it read of each tensor."""
    get_cublas_workspace(None, False, False)  # TE makes it once, at a size that no model changes.
    read = {}
    get = weights._StoredTensors.__getitem__

    def recorded(self, key):
        tensor = get(self, key)
        read[key] = read.get(key, 0) + tensor.nbytes
        return tensor

    loader = AutoBridge.load_hf_weights if with_bridges_loop else weights.load_weights
    with (
        mock.patch.object(weights._StoredTensors, "__getitem__", recorded),
        mock.patch.object(weights, "load_weights", loader),
        PeakBytes() as counter,
    ):
        chunks = load(folder, torch.bfloat16, **layout)
    own = sum(parameter.nbytes for chunk in chunks for parameter in chunk.parameters())
    return {"own": own, "peak": counter.peak, "read": read}


def differences(quantised, plain, **layout):
    """Returns the names of the parameters that differ between our loading of one folder and Bridge's of another."""
    (ours,) = load(quantised, **layout)
    with mock.patch.object(weights, "load_weights", AutoBridge.load_hf_weights):
        (theirs,) = load(plain, **layout)
    expected = dict(theirs.named_parameters())
    return [name for name, value in ours.named_parameters() if not torch.equal(value, expected[name])]


def refusal(folder):
    try:
        load(folder)
    except UserError as error:
        return str(error)


def downloaded(repository, cache):
    """Loads a folder as if it were on the Hub, through the Hub's own filter. Returns the files that were fetched."""
    from huggingface_hub.utils import filter_repo_objects

    def snapshot_download(name, revision, allow_patterns):
        files = [str(path.relative_to(repository)) for path in repository.rglob("*") if path.is_file()]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            (cache / file).parent.mkdir(parents=True, exist_ok=True)
            (cache / file).write_bytes((repository / file).read_bytes())
        return str(cache)

    with mock.patch("huggingface_hub.snapshot_download", snapshot_download):
        load("someone/model")
    return {str(path.relative_to(cache)) for path in Path(cache).rglob("*") if path.is_file()}
