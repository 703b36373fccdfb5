"""Loads adapters with vLLM's or SGLang's own code, and reads the updates back out of the server's LoRA buffers.

This runs in a process that has the server on its path. It builds the server's real model class and uses its real LoRA
manager. No kernel runs. docs/verification.md lists what replaces the GPU.
"""

import re
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file
from torch import Tensor

MAX_RANK = 8
# One name for each layer, and for all the projections that the servers fuse into it.
FUSED_LAYERS = {
    "gate": "router",
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa", "fused_qkv_a_proj_with_mqa"), "fused_qkv_a_proj"),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), "in_proj_qkvz"),
    **dict.fromkeys(("in_proj_b", "in_proj_a"), "in_proj_ba"),
}
# SGLang's module for a model type, where it has another name. Its registry would import every model to find one.
SGLANG_MODULES = {
    "deepseek_v3": "deepseek_v2",
    "gemma3": "gemma3_mm",
    "gemma3_text": "gemma3_causal",
    "glm_moe_dsa": "glm4_moe",
    "llama4": "mllama4",
    "llama4_text": "llama4",
    "qwen3_5_moe": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5_text",
}

# Each layer's s * B @ A by "LAYER.KIND", fused as both servers fuse them.
Updates = dict[str, Tensor]
Reader = Callable[[Path], Updates]


def read_adapters(server: str, model_folder: Path, adapters: list[Path]) -> list[Updates | str]:
    """Returns each adapter's updates, or the error with which the server refused it."""
    reader_for = vllm_reader if server == "vllm" else sglang_reader
    read = reader_for(model_folder, f"file://{model_folder}/store")
    results: list[Updates | str] = []
    for adapter in adapters:
        try:
            results.append(read(adapter))
        except Exception as error:  # A refusal is a result.
            results.append(f"{type(error).__name__}: {error}")
    return results


def update_key(name: str) -> str:
    leaf = name.rpartition(".")[2]
    layer = re.search(r"\.([0-9]+)\.", name)
    return f"{layer[1] if layer else ''}.{'experts.' * ('.experts.' in name)}{FUSED_LAYERS.get(leaf, leaf)}"


def vllm_reader(model_folder: Path, store: str) -> Reader:
    use_placeholders("torchvision")
    from vllm import config, distributed
    from vllm.lora.request import LoRARequest
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.model_executor.layers.fused_moe import config as moe_config
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform

    # This would prepare kernels and workers, for which it needs triton-cpu.
    CpuPlatform.check_and_update_config = staticmethod(lambda _: None)
    TritonExperts._supports_current_device = staticmethod(lambda: True)  # chosen for LoRA, and never called here
    # A CPU has no kernels for experts without a gate, and says so as soon as they are described.
    moe_config.current_platform = MagicMock(wraps=CpuPlatform(), is_xpu=lambda: True)
    registry._run_in_subprocess = lambda function: function()  # which would import vLLM again for each model
    base = config.ModelConfig(
        str(model_folder), skip_tokenizer_init=True, dtype="float32", enforce_eager=True, language_model_only=True
    )
    settings = config.VllmConfig(model_config=base, lora_config=config.LoRAConfig(max_lora_rank=MAX_RANK))
    with config.set_current_vllm_config(settings):
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.destroy_model_parallel()  # A dense model's groups lack the one that experts need.
        distributed.initialize_model_parallel()
        model = initialize_model(settings)
        # The names that vLLM looks for in an adapter can depend on those that it met in the checkpoint.
        model.load_weights(load_file(model_folder / "model.safetensors").items())
        for module in model.modules():
            if isinstance(module, RoutedExperts):
                module.quant_method.process_weights_after_loading(module)
        worker = WorkerLoRAManager(settings, torch.device("cpu"), model.embedding_modules)
        worker.create_lora_manager(model, settings)

    def multiply(a_slices: list[Tensor], b_slices: list[Tensor]) -> Tensor:
        return torch.cat([b[0] @ a[0] for a, b in zip(a_slices, b_slices, strict=True)], -2)

    def read(path: Path) -> Updates:
        worker.remove_all_adapters()
        worker.add_adapter(LoRARequest("adapter", 1, str(path)))
        manager, updates = worker._adapter_manager, {}
        for name, layer in manager.modules.items():
            if name.endswith(".experts"):
                updates[update_key(f"{name}.gate_up_proj")] = multiply(
                    layer.w13_lora_a_stacked, layer.w13_lora_b_stacked
                )
                updates[update_key(f"{name}.down_proj")] = multiply(layer.w2_lora_a_stacked, layer.w2_lora_b_stacked)
            else:
                updates[update_key(name)] = multiply(layer.lora_a_stacked, layer.lora_b_stacked)[0]
        if manager.get_adapter(1).loras.keys() - manager.modules.keys():
            updates["unused keys"] = torch.ones(1)
        return updates

    return read


class Placeholders:
    """Mocks compiled packages that a server imports, and does not call while it loads an adapter."""

    def __init__(self, packages: tuple[str, ...]) -> None:
        self.packages = packages

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self.packages else None

    def create_module(self, spec: ModuleSpec) -> Any:
        return MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module: Any) -> None:
        pass


@cache
def use_placeholders(*packages: str) -> None:
    from transformers import PreTrainedModel  # noqa: F401 (it must look for torchvision first)

    sys.meta_path.append(Placeholders(packages))


def sglang_reader(model_folder: Path, store: str) -> Reader:
    use_placeholders("sgl_kernel", "torchvision", "uvicorn")
    if is_first := not torch.distributed.is_initialized():
        torch.ops.sgl_kernel = MagicMock()
        plain_tensor = torch.tensor  # pinning memory needs a GPU
        Tensor.pin_memory = lambda self, *_: self
        torch.tensor = lambda *args, pin_memory=False, **kwargs: plain_tensor(*args, **kwargs)
    from sglang.srt import runtime_context
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.distributed import parallel_state
    from sglang.srt.hf_transformers import get_config
    from sglang.srt.lora.lora_manager import LoRAManager
    from sglang.srt.lora.lora_registry import LoRARef
    from sglang.srt.server_args import ServerArgs

    if is_first:
        settings = ServerArgs(model_path="dummy", device="cpu")
        runtime_context.publish(settings, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0))
        parallel_state.init_distributed_environment(1, 0, store, 0, "gloo")
        parallel_state.initialize_model_parallel(backend="gloo")
    config = get_config(str(model_folder), trust_remote_code=False)
    text = config.get_text_config()
    for heads in ("linear_num_key_heads", "linear_num_value_heads"):  # SGLang's CPU loader adds these, padded for TP.
        setattr(text, f"{heads}_cpu", getattr(text, heads, None))
    module = SGLANG_MODULES.get(config.model_type, config.model_type)
    model_class = getattr(import_module(f"sglang.srt.models.{module}"), config.architectures[0])

    def read(path: Path) -> Updates:
        adapter = LoRARef(lora_name="adapter", lora_path=str(path), pinned=False)
        settings = runtime_context.get_server_args()
        manager = LoRAManager(
            model_class(config=config), config, 2, LoadConfig(), torch.float32, settings, lora_paths=[adapter]
        )
        manager.memory_pool.strict_loading = path.name in ("sglang", "forced")  # a skipped key is then an error
        manager.fetch_new_loras({adapter.lora_id})
        slot, scale = manager.memory_pool.get_buffer_id(adapter.lora_id), manager.loras[adapter.lora_id].scaling
        updates = {}
        for name, layer in (item for layers in manager.lora_modules for item in layers.items()):
            if name.endswith(".experts"):  # their B is already scaled
                for leaf in ("gate_up", "down"):
                    a, b = (getattr(layer, f"{leaf}_lora_{factor}_weights")[slot] for factor in "ab")
                    updates[update_key(f"{name}.{leaf}_proj")] = sglang_update(a, b, None)
            elif name.endswith("fused_qkv_a_proj_with_mqa"):
                a, b = layer.A_buffer[slot], layer.B_buffer[slot]
                updates[update_key(name)] = scale * sglang_update(a, b, [layer.first_output_dim])
            else:
                suffix = "_qkv" if name.endswith("qkv_proj") else ""
                a, b = (getattr(layer, f"{factor}_buffer{suffix}")[slot] for factor in "AB")
                updates[update_key(name)] = scale * sglang_update(a, b, layer.output_offset[1:-1].tolist())
        return updates

    return read


def sglang_update(a: Tensor, b: Tensor, offsets: list[int] | None) -> Tensor:
    """Computes what SGLang's kernels do. A has one block of rows for each slice of B; experts' slices are equal."""
    blocks = a.split(b.shape[-1], -2)
    slices = b.tensor_split(len(blocks) if offsets is None else offsets, -2)
    return torch.cat([part @ block for part, block in zip(slices, blocks, strict=True)], -2)
