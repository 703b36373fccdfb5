"""Loads our exports with vLLM's and SGLang's own code, on the CPU, and compares what reaches their LoRA buffers.

The official wheels and the plain-Python packages that they import are installed in the user's cache folder, never in
the environment. Each server runs in a process of its own, builds its real model class and loads each adapter with its
real manager. No kernel runs. docs/formats.md lists what stands in for the GPU.

Two things must hold: an export gives every layer the update s * B @ A, and `verify` passes exactly the files that do.
Updates are keyed "LAYER.KIND", fused as both servers fuse them.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

VERSIONS = {"vllm": "0.35.0", "sglang": "1.0.1"}
# Requirements of the servers that their loading code imports. The second group would bring another torch.
IMPORTED = (
    "aiohttp blake3 cachetools cbor2 cloudpickle fastapi ipython jsonschema msgspec openai orjson oss-harmony "
    "partial-json-parser prometheus-client py-cpuinfo pybase64 pyzmq requests sentencepiece setproctitle uvloop"
)
IMPORTED_ALONE = "apache-tvm-ffi==0.1.11 compressed-tensors==0.20.1 gguf llguidance loguru meteorjson<4 xgrammar==0.2.9"
TOLERANCE = 1e-6
MAX_RANK = 8

# Both servers refuse very small heads.
SIZES = {"hidden_size": 256, "head_dim": 32}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt_oss": ("gpt_oss", {}),
    "gpt_oss_square": ("gpt_oss", {"intermediate_size": 256}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_moe_dense_layer": ("qwen3_moe", {"mlp_only_layers": [0]}),
    **{family: (family, {}) for family in ("mixtral", "granitemoe", "qwen2", "qwen3", "llama")},
}
DENSE_SPECS: dict[str, dict[str, Any]] = {
    "default": {},
    "rslora": {"rslora": True},
    "k_only": {"targets": ["k_proj"]},
    "down_only": {"targets": ["layers.1.*.down_proj"]},
}
MOE_SPECS: dict[str, dict[str, Any]] = {
    "shared": {"experts": "shared"},
    "shared_outer": {"experts": "shared_outer"},
    "top_k_rslora": {"expert_rank": "top_k", "rslora": True},
    "gate_up_only": {"targets": ["experts.gate_up_proj"]},
    "router": {"targets": ["all-linear", "router"]},
}

Updates = dict[str, Tensor]
Reader = Callable[[Path], Updates]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", choices=VERSIONS, help="check this one alone")
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.read:
        read_all(arguments.server, arguments.read)
        return 0
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    failures = 0
    for server in [arguments.server] if arguments.server else VERSIONS:
        with tempfile.TemporaryDirectory() as folder:
            failures += check(server, Path(folder))
    return int(failures > 0)


def check(server: str, folder: Path) -> int:
    installed = import_module("tests.packages").installed
    groups = {
        server: f"--no-deps {server}=={VERSIONS[server]}",
        "server-imports": IMPORTED,
        "server-imports-alone": f"--no-deps {IMPORTED_ALONE}",
    }
    paths = [installed(name, f"--only-binary=:all: {requirements}") for name, requirements in groups.items()]
    cases = list(write_cases(server, folder))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "VLLM_CACHE_ROOT": str(paths[0] / "cache"),
    }
    command = [sys.executable, __file__, "--server", server, "--read", str(folder)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{server} did not start:\n{result.stdout[-3000:]}\n{result.stderr[-6000:]}")

    failures, exports, worst, silent, refused = 0, 0, 0.0, 0, 0
    for path, is_ours, passed_verify, expected in cases:
        refusal = path / "refusal.txt"
        error = float("inf") if refusal.exists() else difference(load_file(path / "updates.safetensors"), expected)
        acts = error < TOLERANCE
        exports, worst = exports + is_ours, max(worst, error if is_ours else 0)
        refused, silent = refused + refusal.exists(), silent + (not acts and not refusal.exists())
        if acts != passed_verify or (is_ours and not acts):
            failures += 1
            reason = refusal.read_text()[:300] if refusal.exists() else f"relative error {error:.2g}"
            print(f"FAILED {server} {path.relative_to(folder)}: {reason}; verify passed it: {passed_verify}")
    print(
        f"{server} {VERSIONS[server]}: {exports} exports, worst relative error {worst:.1e}. Of {len(cases) - exports} "
        f"files made for other consumers it refused {refused} and loaded {silent} wrongly. {failures} failures."
    )
    return failures


def write_cases(server: str, folder: Path) -> Iterator[tuple[Path, bool, bool, Updates]]:
    """Each adapter in each format: its folder, whether it is meant for `server`, verify's verdict, its updates."""
    from lora_bridge import LoraSpec, inject
    from lora_bridge.formats.export import consumer_tensors, export_adapter
    from lora_bridge.formats.files import read_files
    from lora_bridge.formats.serving import unsupported_reason
    from lora_bridge.formats.verdicts import judge
    from lora_bridge.models.adapted import find_sites

    tiny_models = import_module("tests.tiny_models")
    for label, (family, changes) in MODELS.items():
        is_moe = family in tiny_models.MOE_FAMILIES
        for name, options in (DENSE_SPECS | (MOE_SPECS if is_moe else {})).items():
            model = tiny_models.tiny_model(family, **SIZES, **changes)
            model.config.architectures = [type(model).__name__]
            model.config.save_pretrained(folder / label)
            config, projections = model.config, find_sites(model).projections
            weights = tiny_models.randomise_b(inject(model, LoraSpec(rank=5, alpha=3, **options)))
            refused = any(unsupported_reason("sglang", factors.projection, config) for factors in weights.values())
            formats: Any = ("peft", "vllm") if refused else ("peft", "vllm", "sglang")
            for format in formats:
                export_adapter(weights, folder / label / name / format, format, config=config)
            if server in formats:  # as verl and miles ask for it
                outer = server == "sglang" and name == "shared_outer"
                tensors, forced = consumer_tensors(weights, server, config, rank=MAX_RANK, alpha=7, shared_outer=outer)  # type: ignore[arg-type]
                (folder / label / name / "forced").mkdir()
                save_file(tensors, folder / label / name / "forced" / "adapter_model.safetensors")
                (folder / label / name / "forced" / "adapter_config.json").write_text(json.dumps(forced))
            for path in sorted((folder / label / name).iterdir()):
                verdict = judge(read_files(path), server, projections, config)  # type: ignore[arg-type]
                yield path, path.name in (server, "forced"), not verdict.problems, our_updates(weights, projections)


def our_updates(weights: dict[str, Any], projections: list[Any]) -> Updates:
    """In transformers' row order, which both servers' fused base weights keep."""
    parts: dict[str, list[Tensor]] = {}
    for p in projections:
        update = torch.zeros(*[p.num_experts] * bool(p.num_experts), p.out_features, p.in_features)
        if factors := weights.get(p.name):
            update += factors.plan.scale * factors.b @ factors.a
        parts.setdefault(update_key(p.name), []).append(update)
    return {key: torch.cat(updates, -2) for key, updates in parts.items()}


def update_key(name: str) -> str:
    leaf = name.rpartition(".")[2]
    leaf = {"gate": "router", "gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}.get(leaf, leaf)
    leaf = "qkv_proj" if leaf in ("q_proj", "k_proj", "v_proj") else leaf
    return f"{re.findall(r'[0-9]+', name)[0]}.{'experts.' * ('.experts.' in name)}{leaf}"


def difference(served: Updates, expected: Updates) -> float:
    """The worst relative error of any one matrix. A layer that is not adapted must get nothing."""
    worst = float(any(update.any() for key, update in served.items() if key not in expected))
    for key, update in expected.items():
        gap = (served.get(key, 0) - update).norm(dim=(-2, -1)) / update.norm(dim=(-2, -1)).clamp_min(1e-30)
        worst = max(worst, gap.max().item())
    return worst


def read_all(server: str, folder: Path) -> None:
    reader_for = vllm_reader if server == "vllm" else sglang_reader
    for config in sorted(folder.glob("*/config.json")):
        read = reader_for(config.parent, f"file://{folder}/store")
        for path in sorted(config.parent.glob("*/*")):
            try:
                updates = read(path)
            except Exception as error:  # a refusal is a result
                (path / "refusal.txt").write_text(f"{type(error).__name__}: {error}")
            else:
                save_file({key: update.contiguous() for key, update in updates.items()}, path / "updates.safetensors")


def vllm_reader(model_folder: Path, store: str) -> Reader:
    from vllm import config, distributed
    from vllm.lora.request import LoRARequest
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.check_and_update_config = staticmethod(
        lambda _: None
    )  # it readies kernels and workers, and wants triton-cpu
    TritonExperts._supports_current_device = staticmethod(lambda: True)  # chosen for LoRA, and never called here
    base = config.ModelConfig(str(model_folder), skip_tokenizer_init=True, dtype="float32", enforce_eager=True)
    settings = config.VllmConfig(model_config=base, lora_config=config.LoRAConfig(max_lora_rank=MAX_RANK))
    with config.set_current_vllm_config(settings):
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, store, 0, "gloo")
            distributed.initialize_model_parallel()
        model = initialize_model(settings)
        for module in model.modules():
            if isinstance(module, RoutedExperts):
                module.quant_method.process_weights_after_loading(module)
        worker = WorkerLoRAManager(settings, torch.device("cpu"), model.embedding_modules)
        worker.create_lora_manager(model, settings)

    def product(a_slices: list[Tensor], b_slices: list[Tensor]) -> Tensor:
        return torch.cat([b[0] @ a[0] for a, b in zip(a_slices, b_slices, strict=True)], -2)

    def read(path: Path) -> Updates:
        worker.remove_all_adapters()
        worker.add_adapter(LoRARequest("adapter", 1, str(path)))
        manager, updates = worker._adapter_manager, {}
        for name, layer in manager.modules.items():
            if name.endswith(".experts"):
                updates[update_key(f"{name}.gate_up_proj")] = product(
                    layer.w13_lora_a_stacked, layer.w13_lora_b_stacked
                )
                updates[update_key(f"{name}.down_proj")] = product(layer.w2_lora_a_stacked, layer.w2_lora_b_stacked)
            elif ".layers." in name:
                updates[update_key(name)] = product(layer.lora_a_stacked, layer.lora_b_stacked)[0]
        if manager.get_adapter(1).loras.keys() - manager.modules.keys():
            updates["unused keys"] = torch.ones(1)
        return updates

    return read


class Placeholders:
    """Empty stand-ins for the compiled packages that SGLang imports, and does not call while it loads an adapter."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_compiled = name.partition(".")[0] in ("sgl_kernel", "torchvision")
        return ModuleSpec(name, self, is_package=True) if is_compiled else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> Any:
        return MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module: Any) -> None:
        pass


def sglang_reader(model_folder: Path, store: str) -> Reader:
    from transformers import AutoConfig, PreTrainedModel  # noqa: F401 (it must look for torchvision first)

    if is_first := not torch.distributed.is_initialized():
        sys.meta_path.append(Placeholders())
        plain_tensor = torch.tensor  # pinning memory needs a GPU
        Tensor.pin_memory = lambda self, *_: self  # type: ignore[method-assign]
        torch.tensor = lambda *args, pin_memory=False, **kwargs: plain_tensor(*args, **kwargs)
    from sglang.srt import runtime_context
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.distributed import parallel_state
    from sglang.srt.lora.lora_manager import LoRAManager
    from sglang.srt.lora.lora_registry import LoRARef
    from sglang.srt.server_args import ServerArgs

    if is_first:
        settings = ServerArgs(model_path="dummy", device="cpu")
        runtime_context.publish(settings, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0))
        parallel_state.init_distributed_environment(1, 0, store, 0, "gloo")
        parallel_state.initialize_model_parallel(backend="gloo")
    config = AutoConfig.from_pretrained(model_folder)
    model_class = getattr(import_module(f"sglang.srt.models.{config.model_type}"), config.architectures[0])

    def read(path: Path) -> Updates:
        adapter = LoRARef(lora_name="adapter", lora_path=str(path), pinned=False)
        settings = runtime_context.get_server_args()
        manager = LoRAManager(
            model_class(config), config, 2, LoadConfig(), torch.float32, settings, lora_paths=[adapter]
        )
        manager.memory_pool.strict_loading = path.name in ("sglang", "forced")  # a skipped key is then an error
        manager.fetch_new_loras({adapter.lora_id})
        slot, scale = manager.memory_pool.get_buffer_id(adapter.lora_id), manager.loras[adapter.lora_id].scaling
        updates = {}
        for name, layer in (item for layers in manager.lora_modules for item in layers.items()):
            if name.endswith(".experts"):  # their B is already scaled
                for leaf in ("gate_up", "down"):
                    a, b = (getattr(layer, f"{leaf}_lora_{factor}_weights")[slot] for factor in "ab")
                    updates[update_key(f"{name}.{leaf}_proj")] = sglang_product(a, b, None)
            else:
                suffix = "_qkv" if name.endswith("qkv_proj") else ""
                a, b = (getattr(layer, f"{factor}_buffer{suffix}")[slot] for factor in "AB")
                updates[update_key(name)] = scale * sglang_product(a, b, layer.output_offset[1:-1].tolist())
        return updates

    return read


def sglang_product(a: Tensor, b: Tensor, offsets: list[int] | None) -> Tensor:
    """What its kernels compute: A holds one block of rows for each slice of B. Experts' slices are equal."""
    blocks = a.split(b.shape[-1], -2)
    slices = b.tensor_split(len(blocks) if offsets is None else offsets, -2)
    return torch.cat([part @ block for part, block in zip(slices, blocks, strict=True)], -2)


if __name__ == "__main__":
    sys.exit(main())
