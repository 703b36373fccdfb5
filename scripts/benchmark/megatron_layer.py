"""Per-expert adapters in a Megatron layer of Qwen3-30B-A3B's shape, ours and Megatron-Bridge's, on the CPU runtime.

The base layer's kernels are stand-ins there, so only what an adapter adds to "frozen" means anything.
"""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lora_bridge import LoraSpec, inject
from lora_bridge.cpu_runtime import CPU_PROVIDER_SETTINGS, enable_cpu_runtime
from scripts.benchmark.measure import Case, Options, Result, measure, on_two_ranks

_RANK, _TOKENS, _HIDDEN = 16, 1024, 2048
_NAMES = ("ours", "bridge", "frozen")


def cases(options: Options) -> Iterator[Case]:
    if options.device.type == "cpu" and find_spec("megatron") and find_spec("megatron.bridge"):
        yield Case("megatron 128 experts rank=16", {name: partial(_run, name, 1) for name in _NAMES}, _TOKENS)
        contestants = {name: partial(on_two_ranks, partial(_run, name, 2)) for name in _NAMES}
        yield Case("megatron attention TP2 rank=16", contestants, _TOKENS)


class _Counter(TorchDispatchMode):
    """Counts operator calls, and the bytes of each collective's largest tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.calls = self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.calls += 1
        if func.namespace == "c10d":
            self.bytes += max(x.nbytes for x in tree_leaves(args) if isinstance(x, torch.Tensor))
        return func(*args, **(kwargs or {}))


def _model(tp: int, dtype: torch.dtype) -> Any:
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    from lora_bridge.engines.megatron.loading import start_parallel_state
    from lora_bridge.engines.megatron.settings import MegatronSettings

    start_parallel_state(MegatronSettings(tp=tp, ep=tp))
    experts = 128 if tp == 1 else 8
    config = TransformerConfig(
        num_layers=1,
        hidden_size=_HIDDEN,
        num_attention_heads=32,
        num_query_groups=4,
        kv_channels=128,
        num_moe_experts=experts,
        moe_ffn_hidden_size=768,
        moe_router_topk=8,
        moe_grouped_gemm=True,
        tensor_model_parallel_size=tp,
        expert_model_parallel_size=tp,
        expert_tensor_parallel_size=1,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall",
        attention_dropout=0.0,
        **{
            "sequence_parallel": tp > 1,
            "params_dtype": dtype,
            "perform_initialization": False,
            **CPU_PROVIDER_SETTINGS,
        },
    )
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(num_experts=experts, moe_grouped_gemm=True)
    model = GPTModel(config, spec, vocab_size=8, max_sequence_length=_TOKENS)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.uniform_(-0.03, 0.03)
    return model.requires_grad_(False)


def _run(contestant: str, tp: int, options: Options) -> Result:
    enable_cpu_runtime()
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = _model(tp, options.dtype)
    targets = ["linear_fc1", "linear_fc2"] if tp == 1 else ["linear_qkv", "linear_proj"]
    if contestant == "ours":
        inject(model, LoraSpec(rank=_RANK, targets=targets))
    elif contestant == "bridge":
        from megatron.bridge.peft.lora import LoRA

        LoRA(target_modules=targets, dim=_RANK, share_expert_adapters=False)([model])
    layer = model.decoder.layers[0]
    block = layer.mlp if tp == 1 else partial(layer.self_attention, attention_mask=None)
    hidden = torch.randn(_TOKENS // tp, 1, _HIDDEN, dtype=options.dtype, generator=torch.Generator().manual_seed(1))

    def work() -> dict[str, torch.Tensor]:
        model.zero_grad()
        output = block(hidden.requires_grad_())[0]
        output.sum().backward()
        return {"output": output}  # B is zero in both, so this checks the work and not the adapters

    result = measure(work, options)
    with _Counter() as counter:
        work()
    result.metrics |= {"operator calls": counter.calls, "MB in collectives": counter.bytes / 1e6}
    return result
