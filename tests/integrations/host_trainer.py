"""Builds, wraps and steps a model as the trainers on Megatron-Bridge do, without our own engine."""

import contextlib
import re
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.bridge import AutoBridge
from megatron.bridge.peft.utils import create_peft_hook
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_model_config

from lora_bridge import UserError
from lora_bridge.cpu_runtime import CPU_PROVIDER_SETTINGS
from lora_bridge.distributed import gather_objects
from lora_bridge.engines.megatron.loading import start_parallel_state
from lora_bridge.engines.megatron.settings import MegatronSettings
from tests.integrations.oracle import tokens
from tests.tiny_models import tiny_model

LR, EPS, MAX_NORM = 1e-2, 1e-5, 0.1


def base_folder(folder, family):
    path = Path(folder, family)
    if dist.get_rank() == 0 and not path.exists():
        with mock.patch.object(dist, "is_initialized", return_value=False):  # newer releases would wait for the others
            tiny_model(family).save_pretrained(path)
    dist.barrier()
    return str(path)


def refused(words):
    """Expects a UserError whose message holds `words`."""
    return pytest.raises(UserError, match=re.escape(words))


@contextlib.contextmanager
def providers_for_cpu(dtype=torch.float32, **settings):
    """Hosts make their own provider. This gives it the dtype, and turns off the kernels that a CPU lacks."""
    original = AutoBridge.to_megatron_provider
    precision = {"bf16": dtype == torch.bfloat16, "fp16": False}
    precision |= dict.fromkeys(("params_dtype", "pipeline_dtype", "autocast_dtype"), dtype)
    plain = {"gradient_accumulation_fusion": False, "attention_dropout": 0.0, "hidden_dropout": 0.0}

    def to_megatron_provider(*args, **kwargs):
        provider = original(*args, **kwargs)
        # gpt-oss keeps its fused activation, which our LoRA has to turn off.
        kept = {"bias_activation_fusion": True} if provider.activation_func_clamp_value else {}
        for key, value in (CPU_PROVIDER_SETTINGS | kept | precision | plain | settings).items():
            setattr(provider, key, value)
        return provider

    with mock.patch.object(AutoBridge, "to_megatron_provider", to_megatron_provider):
        yield


def build(path, lora, *, tp=1, ep=1, etp=1, pp=1, dtype=torch.float32, ddp=None, load=True, **settings):
    """Builds the model in a host's order: adapters through a pre-wrap hook, the cast and DDP, then base weights."""
    start_parallel_state(MegatronSettings(tp=tp, ep=ep, etp=etp, pp=pp))
    layout = {
        "tensor_model_parallel_size": tp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
        "pipeline_model_parallel_size": pp,
        "sequence_parallel": tp > 1,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_load_balancing_type": "none",
    }
    bridge = AutoBridge.from_hf_pretrained(path)
    with providers_for_cpu(dtype, **layout | settings):
        provider = bridge.to_megatron_provider(load_weights=False)
    provider.finalize()
    if lora is not None:
        provider.register_pre_wrap_hook(create_peft_hook(lora))
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True, **ddp or {})
    model = provider.provide_distributed_model(ddp_config=ddp_config)
    if load:
        bridge.load_hf_weights(model)
    return bridge, model


def optimizer_for(model):
    config = get_model_config(model[0])
    config.finalize_model_grads_func = finalize_model_grads
    settings = OptimizerConfig(
        lr=LR,
        min_lr=LR,
        adam_eps=EPS,
        clip_grad=MAX_NORM,
        weight_decay=0.0,
        bf16=config.bf16,
        params_dtype=config.params_dtype,
        use_distributed_optimizer=True,
        overlap_param_gather=model[0].ddp_config.overlap_param_gather,
    )
    return get_megatron_optimizer(settings, model)


def forward(model, step=99, *, backward=False):
    """Returns each token's loss on every rank. All data-parallel ranks get the same tokens."""
    ids = tokens(step)

    def forward_step(_, chunk):
        positions = torch.arange(ids.shape[1] - 1).expand(2, -1)
        return chunk(ids[:, :-1], positions, None, labels=ids[:, 1:]), lambda x: (x.mean(), x.tolist())

    run = partial(get_forward_backward_func(), num_microbatches=1, seq_length=ids.shape[1] - 1, micro_batch_size=2)
    with torch.set_grad_enabled(backward):
        losses = run(forward_step_func=forward_step, data_iterator=None, model=model, forward_only=not backward)
    return torch.tensor(gather_objects(losses)[-1][0])


def train(model, optimizer, steps):
    """Trains, and returns the loss and the gradient's norm of each step."""
    results = []
    for step in steps:
        optimizer.zero_grad()
        for chunk in model:
            chunk.zero_grad_buffer()
        loss = forward(model, step, backward=True).mean()
        results.append([float(loss), float(optimizer.step()[1])])
    return torch.tensor(results)


def base_state(model):
    states = (chunk.state_dict().items() for chunk in model)
    return [x.clone() for state in states for name, x in state if ".adapter." not in name and "_extra" not in name]


def count_changed(before, model):
    return sum(not torch.equal(old, new) for old, new in zip(before, base_state(model), strict=True))
