"""Running the GPU's code at real size on meta tensors, and counting launches, bytes, host waits and memory."""

import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.adapters.layout import FactorLayout
from lora_bridge.data.sample import Sample
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.huggingface.loading import build_skeleton
from lora_bridge.engines.huggingface.quantization import planned_stacks
from lora_bridge.models.adapted import find_sites
from lora_bridge.models.huggingface import decode_layers, paths
from lora_bridge.models.huggingface.stacks import stack_slots
from lora_bridge.ops import frozen
from lora_bridge.ops.registry import FAST_PATHS, run_check
from lora_bridge.ops.triton_gemm import TritonGemm
from lora_bridge.planning.known_models import known_config
from lora_bridge.planning.settings import engine_settings, model_source
from lora_bridge.sampling import sampler
from lora_bridge.spec import plan_adapters
from tests.ops.launches import intercepted_launches

aten = torch.ops.aten
META = torch.device("meta")
# These touch only as much of their first operand as they return or are given.
_INDEXING = {"embedding", "index_select", "index", "gather", "index_copy_"}


class Counts(TorchDispatchMode):
    """A launch is one torch operator or Triton kernel, and it moves all of its operands and results once.

    The host gets ones for whatever it reads. `num_keys` is how long the sequences are taken to be.
    """

    def __init__(self, on_launch, num_keys=2048):
        super().__init__()
        self.on_launch, self.num_keys, self._storages = on_launch, num_keys, set()
        self.launches, self.bytes = Counter(), Counter()
        self.host_waits = self.live_bytes = self.peak_bytes = self.offloaded_bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        if function is aten._local_scalar_dense.default and args[0].is_meta:
            self.host_waits += 1
            return 1
        if function is aten._to_copy.default and args[0].is_meta and kwargs.get("device", META) != META:
            dtype = kwargs.get("dtype") or args[0].dtype
            if kwargs.get("non_blocking"):  # an offloaded activation, which the host never reads
                self.offloaded_bytes += args[0].nbytes
                return torch.ones((), dtype=dtype).expand(args[0].shape)
            self.host_waits += 1
            return torch.ones(args[0].shape, dtype=dtype)
        result = function(*args, **kwargs)
        outputs = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.is_meta]
        for output in outputs:
            self._track(output.untyped_storage())
        name = function.__name__.partition(".")[0]
        if outputs and name in ("_to_copy", "copy_") and not inputs[-1].is_meta:
            self.host_waits += not (kwargs.get("non_blocking") or args[2:] == (True,))
        if outputs and not (function.is_view or name == "_unsafe_view" or "empty" in name):
            moved = (
                [*inputs[1:], inputs[-1] if name.endswith("_") else outputs[0]]
                if name in _INDEXING
                else inputs + outputs
            )
            self.add(name, sum(map(_size, moved)))
        return result

    def add(self, name, num_bytes):
        self.launches[name] += 1
        self.bytes[name] += num_bytes

    def triton(self, launch):
        self.on_launch(launch)
        operands = dict(zip(launch.kernel.arg_names, launch.args, strict=False))
        caches = [operands.pop(name) for name in list(operands) if name.endswith(("_SMD", "_SMV"))]
        num_bytes = sum(_size(x) for x in {id(x): x for x in operands.values() if torch.is_tensor(x)}.values())
        if caches:  # attention reads each sequence's visible keys, shared or not; the other kernel writes one
            num_keys = min(self.num_keys, launch.kwargs.get("WINDOW", 1) or self.num_keys)
            num_bytes += len(operands["end_B"]) * num_keys * sum(x.stride(0) * x.element_size() for x in caches)
        self.add(f"{launch.kernel.__module__.rpartition('.')[2]}.{launch.kernel.__name__}", num_bytes)

    def _track(self, storage):
        if (key := storage._cdata) not in self._storages:
            self._storages.add(key)
            self.live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._forget, key, storage.nbytes())

    def _forget(self, key, num_bytes):
        self._storages.remove(key)
        self.live_bytes -= num_bytes


def _size(tensor):
    """Bytes, without the repeats of a broadcast."""
    sizes = (size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return torch.Size(sizes).numel() * tensor.element_size()


@contextmanager
def on_a_meta_gpu(on_launch=lambda launch: None):
    """Makes the meta device take every branch that a GPU takes when all its self-checks pass. Yields the counts."""
    counts = Counts(on_launch)

    class RmsNorm(torch.autograd.Function):
        """One operator, as on CUDA. On the meta device torch spells it out."""

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            counts.add("rms_norm", 2 * x.nbytes)
            return torch.empty_like(x)

        @staticmethod
        def backward(ctx, gradient):
            return torch.empty_like(*ctx.saved_tensors)

    def has_usual_layers(model, attention_layers, _):
        return run_check(lambda: decode_layers._usual_layers(model, attention_layers)).result == "passed"

    def run_and_prefer_unpacking(method, device):
        method()
        return method.func is not frozen._unpack_first  # the choice that needs more memory

    with pytest.MonkeyPatch.context() as patch, intercepted_launches(counts.triton), counts:
        for name, path in FAST_PATHS.items():
            if name not in ("CUDA graphs", "flash-linear-attention"):
                patch.setattr(path, "accepts", lambda device, check: device == META)
                patch.setattr(path, "_usable", {})
        patch.setattr("lora_bridge.sampling.policy.fused_layers_match", has_usual_layers)
        patch.setattr(paths, "may_have_flash", lambda query: True)
        patch.setattr(F, "rms_norm", lambda x, *_: RmsNorm.apply(x))
        patch.setattr(frozen, "_seconds", run_and_prefer_unpacking)
        patch.setattr(frozen, "_fastest", {})
        patch.setattr(sampler, "free_bytes", lambda device: 80e9 - counts.live_bytes)
        patch.setattr(sampler, "_return_memory", lambda device: None)
        patch.setattr("lora_bridge.engines.huggingface.engine.check_forward", lambda *_: None)
        patch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda parameter: None)
        yield counts


def meta_engine(recipe, **config_changes):
    """The recipe's engine at real size. Build it inside `on_a_meta_gpu`, so that its weights are counted."""
    config = known_config(recipe.model.path)
    config.get_text_config().update(config_changes)
    source = model_source(recipe.model)
    with _disable_current_modes():  # The unpacked experts are only placeholders, and must not count.
        model = build_skeleton(config, source).to(source.dtype).requires_grad_(False)
        slots = stack_slots(model)
        for name, stack in planned_stacks(model, source).items():
            slots[name].hold(stack)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach()  # shows it to the counts
    sites = find_sites(model)
    plans = plan_adapters(recipe.lora_spec(), sites.projections)
    for site in sites.sites:
        if site.layout.projections[0].name in plans:
            layout = FactorLayout(site.layout, plans)
            site.attach(Adapter(layout, site.sharding, lambda *_: TritonGemm(), META, site.dtype).eval())
    return TransformersEngine(model, engine_settings(recipe))


@dataclass(frozen=True)
class StepMemory:
    """Bytes of tensors. The CUDA context and the allocator's slack are not among them."""

    weights: int
    adapter_state: int  # factors, gradients and AdamW's moments
    peak: int  # on the device, with the two above
    host: int  # activations that were offloaded


def training_memory(recipe, num_tokens, **config_changes):
    """Counts a step on one micro-batch of the recipe's size. Each sample has `num_tokens` inputs, all supervised."""
    random = np.random.default_rng(0)
    supervised = np.arange(num_tokens + 1) > 0
    samples = [
        Sample(random.integers(1000, size=len(supervised)), supervised) for _ in range(recipe.train.micro_batch_size)
    ]
    with on_a_meta_gpu() as counts:
        engine = meta_engine(recipe, **config_changes)
        factors = sum(parameter.nbytes for parameter in engine.model.parameters() if parameter.requires_grad)
        weights = counts.live_bytes - factors
        engine.forward_backward(samples, lambda _, logprobs: logprobs.sum())
        # The two moments exist only after the first update, but are there during every later backward pass.
        backward_peak = counts.peak_bytes + 2 * factors
        engine.optim_step(1e-5)
        return StepMemory(weights, 4 * factors, max(backward_peak, counts.peak_bytes), counts.offloaded_bytes)
