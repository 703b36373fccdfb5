"""`sglang.launch_server`, made to run on a CPU from the official CUDA wheel. `process.py` starts it.

The HTTP layer, scheduler, radix cache, model classes, LoRA manager, torch attention and sampler are SGLang's own. Its
Triton kernels, for the experts and for all adapters, run in Triton's interpreter.
"""

import multiprocessing
import runpy
import sys
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel  # noqa: F401 (it must look for torchvision first)

from tests.external.live import operators
from tests.external.server_readers import Placeholders

_EXPERT_KERNELS = "sglang.srt.layers.moe.moe_runner.triton_utils"


def leave_out_compiled_packages():
    """Mocks SGLang's CUDA library, and what it imports for images and sound."""
    sys.meta_path.append(Placeholders(("sgl_kernel", "torchvision", "soundfile")))
    sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = MagicMock()


def never_pin_memory():
    def unpinned(factory, *args, pin_memory=False, **kwargs):
        return factory(*args, **kwargs)

    torch.Tensor.pin_memory = lambda tensor, *_: tensor
    for name in ("tensor", "empty", "zeros", "ones", "full", "arange"):
        setattr(torch, name, partial(unpinned, getattr(torch, name)))


def use_the_gpus_expert_kernels():
    import_module(f"{_EXPERT_KERNELS}.fused_moe_triton_config").get_device_name = lambda: "cpu"
    sorting = import_module(f"{_EXPERT_KERNELS}.moe_align_block_size")
    sorting.sgl_moe_align_block_size = lambda *args: operators.sort_into_blocks(*args[:6])
    # SGLang sorts a small batch by adapter in Python, and a large one with a CUDA kernel. This makes every batch small.
    import_module("sglang.srt.lora.lora_moe_runners")._SPARSITY_FACTOR = 0
    kernels = import_module("sglang.kernels.ops.lora.moe.fused_moe_lora_kernel")
    for name in ("fused_moe_lora", "fused_moe_lora_shrink", "fused_moe_lora_expand"):
        setattr(kernels, name, getattr(kernels, f"_{name}"))  # The operators are registered only for CUDA.


def keep_the_experts_in_fp32():
    """SGLang rounds the experts' outputs to fp16 in any model that is not bf16, which would hide a small fault."""
    experts = import_module(f"{_EXPERT_KERNELS}.fused_moe")
    experts.tl = SimpleNamespace(**vars(experts.tl) | {"float16": experts.tl.float32})


def draw_without_the_compiled_hash():
    """Gives the sampler 32 random bits for each token, which depend only on the request's seed and position."""

    def random_bits(seeds, positions, tokens):
        keys = zip(seeds.tolist(), positions.tolist(), strict=True)
        rows = [np.random.default_rng(key).integers(2**32, size=len(tokens), dtype=np.uint32) for key in keys]
        return torch.from_numpy(np.stack(rows))

    import_module("sglang.srt.layers.sampler").murmur_hash32 = random_bits


def import_sglang_only_once():
    """Forks the scheduler's and the detokenizer's processes, which then inherit the replacements."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None


if __name__ == "__main__":
    leave_out_compiled_packages()
    import_module("sglang.srt.entrypoints.http_server")
    never_pin_memory()
    use_the_gpus_expert_kernels()
    keep_the_experts_in_fp32()
    draw_without_the_compiled_hash()
    import_sglang_only_once()
    runpy.run_module("sglang.launch_server", run_name="__main__")
