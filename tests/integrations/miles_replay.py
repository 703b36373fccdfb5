"""Replays the calls that miles (commit 31f1ca961) makes of a LoRA plugin, for machines without miles.

`make test-hosts` runs the same checks against the real functions, given a checkout.
"""

import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from megatron.bridge import AutoBridge

from tests.integrations import host_trainer

_this = sys.modules[__name__]  # where a plugin replaces functions, and so where they are looked up


def register():
    for name in ("miles", "miles.backends", "miles.backends.megatron_utils"):
        sys.modules[name] = ModuleType(name)
    for name in ("lora_utils", "checkpoint"):
        sys.modules[f"miles.backends.megatron_utils.{name}"] = _this


def create_lora_instance(args):
    raise AssertionError("the plugin has not replaced this")


def build(args, dtype):
    return build_with(_this.create_lora_instance(args), args, dtype)


def build_with(lora, args, dtype):
    sizes = {"tp": args.tensor_model_parallel_size, "ep": args.expert_model_parallel_size}
    return host_trainer.build(args.hf_checkpoint, lora, dtype=dtype, load=False, **sizes)[1]


def load(args, model, optimizer, context):
    if context or Path(args.load, "latest_checkpointed_iteration.txt").exists():
        return _this._load_checkpoint_megatron(ddp_model=model, optimizer=optimizer, checkpointing_context=context)[0]
    AutoBridge.from_hf_pretrained(args.load).load_hf_weights(model)
    if args.bf16 and optimizer is not None:
        optimizer.reload_model_params()
    if args.lora_adapter_path:
        return _this.load_lora_adapter(model, args.lora_adapter_path, optimizer=optimizer)[1] or 0
    return 0


def save(args, iteration, model, optimizer):
    folder = Path(args.save, f"iter_{iteration:07d}", "adapter")
    _this.save_lora_checkpoint(model, args, str(folder), optimizer=optimizer, iteration=iteration)


def stream(args, model, kind):
    bridge = AutoBridge.from_hf_pretrained(args.hf_checkpoint)
    if kind == "lora":
        triples = bridge.export_adapter_weights(model, cpu=False, show_progress=False)
    else:
        tasks = bridge.get_conversion_tasks(model)
        triples = bridge.export_hf_weights(model, cpu=False, conversion_tasks=tasks, merge_adapter_weights=False)
    tensors = {}
    for key, tensor, megatron_name in triples:
        # By this name miles finds the two tensors whose padding it cuts off.
        has_vocabulary = megatron_name in ("embedding.word_embeddings.weight", "output_layer.weight")
        assert has_vocabulary == (key in ("model.embed_tokens.weight", "lm_head.weight"))
        if (".lora_A." in key or ".lora_B." in key) == (kind == "lora"):
            tensors[key.replace(".base_layer.", ".")] = tensor
    return tensors


def weight_swapper(args, model):
    copies = {}

    def backup(tag):
        copies[tag] = [parameter.detach().clone() for parameter in model[0].parameters()]

    def restore(tag):
        for parameter, value in zip(model[0].parameters(), copies[tag], strict=True):
            parameter.data.copy_(value)

    return SimpleNamespace(backup=backup, restore=restore)


@contextmanager
def reloadable_group():
    """Yields a wrapped group of all ranks, which only the functions that miles replaces can see through."""

    def unwrapping(function, *args, group, **kwargs):
        return function(*args, group=group.inner, **kwargs)

    names = ("all_reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor")
    with mock.patch.multiple(dist, **{name: partial(unwrapping, getattr(dist, name)) for name in names}):
        yield SimpleNamespace(inner=dist.group.WORLD, size=dist.get_world_size)


def reduce_marked_lora_grads(model):
    assert not any(hasattr(parameter, "_lora_grad_sum_group") for parameter in model[0].parameters())


def _load_checkpoint_megatron(ddp_model, optimizer, checkpointing_context):
    raise AssertionError("a check that needs Megatron-LM's loader brings its own")


def save_lora_checkpoint(model, args, save_dir, *, optimizer=None, opt_param_scheduler=None, iteration=None):
    folder, rank = Path(save_dir), dist.get_rank()
    folder.mkdir(parents=True, exist_ok=True)
    factors = {name: parameter.data.clone() for name, parameter in model[0].named_parameters() if "lora_" in name}
    torch.save(factors, folder / f"adapter_megatron_rank{rank}.pt")
    torch.save([iteration, optimizer.state_dict()], folder / f"training_state_rank{rank}.pt")
    tensors = stream(args, model, "lora")
    if rank == 0:
        torch.save(tensors, folder / "adapter_model.bin")
        config = f'{{"peft_type": "LORA", "r": {args.lora_rank}, "lora_alpha": {args.lora_alpha}}}'
        (folder / "adapter_config.json").write_text(config)
    dist.barrier()


def load_lora_adapter(model, adapter_path, *, optimizer=None, opt_param_scheduler=None):
    factors = torch.load(Path(adapter_path, f"adapter_megatron_rank{dist.get_rank()}.pt"))
    for name, value in factors.items():
        model[0].get_parameter(name).data.copy_(value)
    if optimizer is None:
        return True, None
    iteration, state = torch.load(Path(adapter_path, f"training_state_rank{dist.get_rank()}.pt"))
    optimizer.load_state_dict(state)
    return True, iteration
