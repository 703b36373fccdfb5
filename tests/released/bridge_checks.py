"""A user's own Megatron-Bridge program, written with Bridge's API and our public names. It runs on each rank."""

import json
from argparse import Namespace
from dataclasses import fields

import pytest
import torch
import torch.distributed as dist
from megatron.bridge import AutoBridge
from megatron.bridge.peft.utils import create_peft_hook
from megatron.bridge.training.config import ConfigContainer
from megatron.bridge.utils.instantiate_utils import instantiate
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_model_config, unwrap_model

from lora_bridge import UserError, save_adapter
from lora_bridge.integrations import miles
from lora_bridge.integrations.megatron_bridge import LoRA, base_only, install
from tests.released.runs import FIXTURES, TOKEN_IDS, cpu_runtime, recorded, tensors_of

LORA_DEFAULTS = {
    "target_modules": ["all-linear"],
    "exclude_modules": [],
    "dim": 32,
    "alpha": 32,
    "dropout": 0.0,
    "experts": "per_expert",
    "expert_rank": None,
    "rslora": False,
    "seed": 0,
    "backend": "auto",
    "init_from": None,
    "export_format": "bridge",
}


def build(model_folder, lora, size=1):
    """Builds the model with tensor and expert parallelism of `size`."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(size, expert_model_parallel_size=size, expert_tensor_parallel_size=1)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    bridge = AutoBridge.from_hf_pretrained(str(model_folder))
    provider = bridge.to_megatron_provider(load_weights=False)
    settings = {
        **cpu_runtime().CPU_PROVIDER_SETTINGS,
        **dict.fromkeys(("params_dtype", "pipeline_dtype", "autocast_dtype"), torch.float32),
        "bf16": False,
        "fp16": False,
        "gradient_accumulation_fusion": False,
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "tensor_model_parallel_size": size,
        "expert_model_parallel_size": size,
        "expert_tensor_parallel_size": 1,
        "sequence_parallel": size > 1,
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_load_balancing_type": "none",
    }
    for key, value in settings.items():
        setattr(provider, key, value)
    provider.finalize()
    provider.register_pre_wrap_hook(create_peft_hook(lora))
    ddp = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    model = provider.provide_distributed_model(ddp_config=ddp)
    bridge.load_hf_weights(model)
    get_model_config(model[0]).finalize_model_grads_func = finalize_model_grads
    return bridge, model


def optimizer_for(model):
    config = OptimizerConfig(lr=1e-2, min_lr=1e-2, adam_eps=1e-5, weight_decay=0.0, use_distributed_optimizer=True)
    return get_megatron_optimizer(config, model)


def token_losses(model, *, backward=False):
    inputs, labels = TOKEN_IDS[:, :-1], TOKEN_IDS[:, 1:]
    length = inputs.shape[1]

    def forward_step(_, chunk):
        losses = chunk(inputs, torch.arange(length)[None], None, labels=labels)
        return losses, lambda losses: (losses.mean(), losses.tolist())

    sizes = {"num_microbatches": 1, "seq_length": length, "micro_batch_size": 1}
    with torch.set_grad_enabled(backward):
        (losses,) = get_forward_backward_func()(
            forward_step_func=forward_step, data_iterator=None, model=model, forward_only=not backward, **sizes
        )
    return torch.tensor(losses[0])


def train_three_steps(model, optimizer):
    curves = {"loss": [], "grad_norm": []}
    for _ in range(3):
        optimizer.zero_grad()
        model[0].zero_grad_buffer()
        curves["loss"].append(float(token_losses(model, backward=True).mean()))
        curves["grad_norm"].append(float(optimizer.step()[1]))
    return curves


def sharded_state(model, optimizer, lora, *, is_loading):
    """Describes the adapter and the optimizer's state, as Bridge does for a PEFT checkpoint."""
    metadata = {"distrib_optim_sharding_type": "fully_reshardable", "chained_optim_avoid_prefix": True}
    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = {"model": unwrap_model(model[0]).sharded_state_dict(metadata=metadata)}
    state["optimizer"] = optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
    state["model"] = {key: value for key, value in state["model"].items() if lora.adapter_key_filter(key)}
    return state


def write_checkpoint(fixtures):
    """Trains at tp=2 and ep=2, saves, and returns the curves of the steps after that."""
    folder = fixtures / "megatron"
    lora = LoRA(dim=3, alpha=5, init_from=str(fixtures / "qwen3_moe" / "adapter"))
    _, model = build(fixtures / "qwen3_moe" / "model", lora, size=2)
    optimizer = optimizer_for(model)
    train_three_steps(model, optimizer)
    (folder / "checkpoint").mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(sharded_state(model, optimizer, lora, is_loading=False), str(folder / "checkpoint"))
    save_adapter(model, folder / "adapter")
    if dist.get_rank() == 0:  # This is the `peft` section that Bridge writes into run_config.yaml.
        section = ConfigContainer._convert_value_to_dict(LoRA(dim=3, alpha=5))
        section.pop("params_to_save", None)
        (folder / "peft_section.json").write_text(json.dumps(section, indent=2) + "\n")
    return train_three_steps(model, optimizer)


def resume_checkpoint(adapter_folder):
    """Loads the stored checkpoint, saves its adapter, and returns the curves of the next steps."""
    install()
    lora = instantiate(json.loads((FIXTURES / "megatron" / "peft_section.json").read_text()))
    _, model = build(FIXTURES / "qwen3_moe" / "model", lora, size=dist.get_world_size())
    optimizer = optimizer_for(model)
    state = sharded_state(model, optimizer, lora, is_loading=True)
    loaded = dist_checkpointing.load(state, str(FIXTURES / "megatron" / "checkpoint"))
    unwrap_model(model[0]).load_state_dict(loaded["model"], strict=False)
    optimizer.load_state_dict(loaded["optimizer"])
    save_adapter(model, adapter_folder)
    return train_three_steps(model, optimizer)


def check_the_fields_of_lora_keep_their_order_and_defaults(_):
    names = [field.name for field in fields(LoRA) if field.init]
    assert names[: len(LORA_DEFAULTS)] == list(LORA_DEFAULTS)
    assert {name: getattr(LoRA(), name) for name in LORA_DEFAULTS} == LORA_DEFAULTS


def check_lora_adapts_disables_and_exports(_):
    family = FIXTURES / "gpt_oss"
    lora = LoRA(
        dim=3,
        alpha=5,
        dropout=0.0,
        target_modules=["attention", "experts"],
        exclude_modules=["layers.0.self_attn.*"],
        experts="shared_outer",
        expert_rank=2,
        rslora=True,
        seed=3,
        backend="loop",
        init_from=str(family / "adapter"),
        export_format="vllm",
    )
    bridge, model = build(family / "model", lora)
    expected = recorded("logprobs", "gpt_oss")
    with lora.disable_adapter(model):
        assert (-token_losses(model)).tolist() == pytest.approx(expected["base"], abs=2e-5)
    assert (-token_losses(model)).tolist() == pytest.approx(expected["adapted"], abs=2e-5)

    trained = [name for name, parameter in model[0].named_parameters() if parameter.requires_grad]
    assert {name.partition(".adapter.")[2] for name in trained} == {"lora_a", "lora_b"}

    exported = {key.removeprefix("base_model.model.") for key, _ in bridge.export_adapter_weights(model)}
    assert exported == {key.removeprefix("base_model.model.") for key in tensors_of(family / "vllm")}


def check_base_only_loads_a_checkpoint_without_adapter_keys(folder):
    _, model = build(FIXTURES / "qwen3_moe" / "model", LoRA(dim=3))
    chunk = unwrap_model(model[0])
    with base_only(model):
        dist_checkpointing.save(chunk.sharded_state_dict(), str(folder))
        dist_checkpointing.load(chunk.sharded_state_dict(), str(folder))
    keys = dist_checkpointing.load_tensors_metadata(str(folder))
    assert keys
    assert [key for key in keys if "lora" in key] == []


def check_miles_install_reads_miles_arguments(_):
    with pytest.raises(UserError, match="--lora-rank"):
        miles.install(Namespace(lora_rank=0))
    with pytest.raises(UserError, match="--megatron-to-hf-mode bridge"):
        miles.install(Namespace(lora_rank=4, megatron_to_hf_mode="raw"))
