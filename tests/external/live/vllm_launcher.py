"""`vllm serve`, made to run on a CPU from the official CUDA wheel. `process.py` starts it with its environment.

The HTTP layer, scheduler, prefix cache, model classes, LoRA manager, model runner and sampler are vLLM's own. Its
Triton kernels, those for the experts' adapters among them, run in Triton's interpreter.
"""

import os
import sys

import torch
from vllm import _cpu_ops, _custom_ops
from vllm.entrypoints.cli.main import main
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform

from tests.external.live import operators


class LoraKernels(PunicaWrapperCPU, PunicaWrapperGPU):
    """Takes dense adapters through vLLM's torch code, and the experts' through its Triton kernels for GPUs."""

    def __init__(self, *args, **kwargs):
        PunicaWrapperGPU.__init__(self, *args, **kwargs)

    def update_metadata(self, *args, **kwargs):
        PunicaWrapperBase.update_metadata(self, *args, **kwargs)
        PunicaWrapperGPU.update_metadata(self, *args, **kwargs)


def replace_compiled_operators():
    _cpu_ops.cpu_attn_reshape_and_cache = operators.write_cache
    _cpu_ops.cpu_attention_with_kv_cache = operators.paged_attention
    _custom_ops.topk_softmax = operators.topk_softmax
    _custom_ops.moe_align_block_size = operators.sort_into_blocks
    _custom_ops.moe_lora_align_block_size = operators.sort_into_blocks_by_adapter
    _custom_ops.moe_sum = operators.sum_choices
    torch.ops._C.silu_and_mul = operators.swiglu
    torch.ops._C.swigluoai_and_mul = operators.clamped_swiglu
    # These only spread the work over threads and NUMA nodes.
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
    torch.ops._C.init_cpu_memory_env = lambda *_, **__: None


def use_the_gpus_expert_kernels():
    TritonExperts._supports_current_device = staticmethod(lambda: True)
    CpuPlatform.get_punica_wrapper = staticmethod(lambda: f"{__name__}.{LoraKernels.__name__}")


def import_vllm_only_once():
    """Forks the engine's process, as vLLM does on a GPU, and inspects the model's class without another process.

    The engine then inherits the replacements. Importing is most of the time that a start takes.
    """
    update_config = CpuPlatform.check_and_update_config

    def update_config_and_fork(config):
        update_config(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = staticmethod(update_config_and_fork)
    registry._run_in_subprocess = lambda function: function()


if __name__ == "__main__":
    replace_compiled_operators()
    use_the_gpus_expert_kernels()
    import_vllm_only_once()
    sys.argv.insert(1, "serve")
    main()
