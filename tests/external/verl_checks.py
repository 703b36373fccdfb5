"""Checks verl's own actor worker on two ranks, at TP2 + EP2, without Ray or a rollout engine."""

import re
import shlex
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing

from lora_bridge import LoraSpec
from lora_bridge.distributed import gather_objects
from lora_bridge.engines.megatron.loading import start_parallel_state
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.models.adapted import get_weights
from lora_bridge.models.megatron.checkpointing import unwrapped
from lora_bridge.rehearsal.miniature import byte_tokenizer
from tests.external import verl_on_cpu
from tests.integrations import host_trainer, oracle
from tests.integrations.bridge_checks import ALPHA, RANK, train_alone
from tests.support.ranks import ROOT
from tests.tiny_models import randomise_b, tiny_model, worst_error

# isort: split
from verl.utils import tensordict_utils
from verl.utils.megatron_utils import load_megatron_model_to_gpu, offload_megatron_model_to_cpu
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.utils.losses import sft_loss

SETTINGS = [
    "model.lora.type=lora_bridge",
    f"model.lora.rank={RANK}",
    f"model.lora.alpha={ALPHA}",
    "actor.megatron.tensor_model_parallel_size=2",
    "actor.megatron.expert_model_parallel_size=2",
    "actor.megatron.expert_tensor_parallel_size=1",
    "actor.megatron.override_transformer_config.attention_backend=auto",  # one process can have only one
    "actor.ppo_micro_batch_size_per_gpu=2",
    "rollout.log_prob_micro_batch_size_per_gpu=2",
    f"actor.optim.lr={host_trainer.LR}",
    f"actor.optim.clip_grad={host_trainer.MAX_NORM}",
    "actor.optim.weight_decay=0",
    "actor.optim.total_training_steps=10",
    f"+actor.optim.override_optimizer_config.adam_eps={host_trainer.EPS}",
]


def start_worker(folder, family, *overrides, dtype=torch.float32):
    path = host_trainer.base_folder(folder, family)
    if dist.get_rank() == 0:
        byte_tokenizer().save_pretrained(path)
    dist.barrier()
    overrides = [re.sub(r"^\+*", r"\g<0>actor_rollout_ref.", o) for o in (f"model.path={path}", *SETTINGS, *overrides)]
    config = verl_on_cpu.configuration(["model_engine=megatron", *overrides])
    start_parallel_state(MegatronSettings(tp=2, ep=2))  # verl seeds Megatron only where it finds an accelerator
    worker = ActorRolloutRefWorker(config.actor_rollout_ref, role="actor")
    with host_trainer.providers_for_cpu(dtype), verl_on_cpu.in_float32() if dtype == torch.float32 else nullcontext():
        worker.init_model()
    worker.set_loss_fn(partial(sft_loss, config=None))
    return worker


def batch(step, **flags):
    ids = oracle.tokens(step)
    mask, positions = torch.ones_like(ids), torch.arange(ids.shape[1]).expand_as(ids)
    mask[:, 0] = 0
    rows = {"input_ids": ids, "loss_mask": mask, "position_ids": positions}
    tensors = {key: torch.nested.as_nested_tensor(list(value), layout=torch.jagged) for key, value in rows.items()}
    return tensordict_utils.get_tensordict(tensors, {"temperature": 1.0, **flags})


def token_losses(worker, **flags):
    output = worker.compute_log_prob(batch(99, compute_loss=False, **flags))
    rows = None if output is None else [row[:-1].tolist() for row in output["log_probs"].unbind()]
    return -torch.tensor(gather_objects(rows)[0])


def train(worker, steps):
    outputs = [worker.actor.train_batch(batch(step, update_lr_scheduler=True)) for step in steps]
    metrics = [tensordict_utils.get(output, "metrics") for output in outputs if output is not None]
    return torch.tensor(gather_objects([[each["loss"], each["grad_norm"]] for each in metrics])[0])


def sync(worker, *, base_sync_done):
    """Collects the tensors for the rollout engine as `update_weights` does, starting from offloaded parameters."""
    with verl_on_cpu.without_pinning():
        offload_megatron_model_to_cpu(worker.actor.engine.module)
    assert all(p.untyped_storage().size() == 0 for p in worker.actor.engine.module[0].parameters() if p.requires_grad)
    tensors, config = worker.actor.engine.get_per_tensor_param(base_sync_done=base_sync_done)
    tensors = {name: tensor.clone() for name, tensor in tensors}
    load_megatron_model_to_gpu(worker.actor.engine.module)
    return tensors, config


def whole_run(folder, family, server, experts, target="all-linear"):
    """Trains, syncs the adapter and the base, saves, and resumes with merging on."""
    settings = [f"rollout.name={server}", f"+model.lora.experts={experts}", "+model.lora.expert_rank=2"]
    settings += [] if target == "all-linear" else [f"model.lora.target_modules=[{target}]"]
    worker, path = start_worker(folder, family, *settings), Path(folder, f"verl-{family}-{server}")
    randomise_b(worker.actor.engine.module)
    spec = LoraSpec(rank=RANK, alpha=ALPHA, targets=[target], experts=experts, expert_rank=2)
    expected = train_alone(family, spec, range(6))
    oracle.assert_same_steps(train(worker, range(3)), expected[:3])
    trained, base = token_losses(worker), oracle.token_losses(tiny_model(family))
    oracle.assert_same(token_losses(worker, no_lora_adapter=True), base)

    tensors, config = sync(worker, base_sync_done=True)
    served = oracle.from_adapter_stream(family, tensors, server, config["r"], config["lora_alpha"])
    oracle.assert_computes(served, trained)
    unmerged = oracle.from_checkpoint_tensors(family, sync(worker, base_sync_done=False)[0])
    oracle.assert_computes(unmerged, base)

    worker.save_checkpoint(str(path), global_step=3)
    saved = oracle.from_peft_folder(family, path / "model" / "huggingface" / "adapter")
    oracle.assert_computes(saved, trained)
    oracle.assert_same_steps(train(worker, range(3, 6)), expected[3:])

    resumed = start_worker(folder, family, *settings, "model.lora.merge=True")
    with torch.no_grad():  # megatron-core 0.18 forgets this, which matters only for fp32 parameters
        resumed.load_checkpoint(str(path))
    merged = oracle.from_checkpoint_tensors(family, sync(resumed, base_sync_done=True)[0])
    oracle.assert_computes(merged, trained)
    oracle.assert_same_steps(train(resumed, range(3, 6)), expected[3:])
    oracle.assert_differs(trained, base)


def check_bfloat16_with_a_megatron_base_and_adapter_path(folder):
    start = partial(start_worker, folder, "qwen3_moe", "rollout.name=vllm", dtype=torch.bfloat16)
    base, path = Path(folder, "verl-base"), Path(folder, "verl-bfloat16")
    base.mkdir(exist_ok=True)
    _, plain = host_trainer.build(host_trainer.base_folder(folder, "qwen3_moe"), None, dtype=torch.bfloat16)
    dist_checkpointing.save(unwrapped(plain[0]).sharded_state_dict(), str(base))
    worker = start("actor.megatron.use_dist_checkpointing=True", f"actor.megatron.dist_checkpointing_path={base}")
    before = token_losses(worker)
    train(worker, range(3))
    worker.save_checkpoint(str(path), global_step=3)
    saved, trained = get_weights(worker.actor.engine.module), token_losses(worker)
    warm = start(f"model.lora.adapter_path={path / 'model' / 'dist_ckpt'}")
    assert worst_error(get_weights(warm.actor.engine.module), saved) < 1e-5
    oracle.assert_same(token_losses(warm, no_lora_adapter=True), before)
    warm.load_checkpoint(str(path))
    oracle.assert_same_steps(train(warm, range(3, 6)), train(worker, range(3, 6)))
    oracle.assert_differs(trained, before)


def check_refusals(folder):
    mistakes = {
        "trains every weight": "model.lora.rank=0",
        "Did you mean 'expert_rank'": "+model.lora.expert_rnk=2",
        "experts=shared_outer": "+model.lora.experts_shared_outer_loras=True",
        "lora_B_init_method": "model.lora.lora_B_init_method=xavier",
        "merge=True": "rollout.name=trtllm",
        "sends only base weights": "rollout.checkpoint_engine.backend=nccl",
        "does not adapt routers": "model.lora.target_modules=[router]",
        "started for rank 3": "+model.lora.expert_rank=4",
    }
    for words, override in mistakes.items():
        with host_trainer.refused(words):
            start_worker(folder, "qwen3_moe", "rollout.name=sglang", override)


def check_another_lora_type_is_still_bridges(folder):
    worker = start_worker(folder, "qwen3_moe", "rollout.name=vllm", "model.lora.type=lora", "model.lora.rank=4")
    assert type(worker.actor.engine.peft_cls).__module__.startswith("megatron.bridge.")


def check_the_documented_commands_parse(_):
    commands = re.findall(r"main_ppo(.*?)```", (ROOT / "docs" / "verl.md").read_text(), re.DOTALL)
    configs = [verl_on_cpu.configuration(shlex.split(command.replace("\\\n", ""))) for command in commands]
    assert [config.actor_rollout_ref.model.lora.type for config in configs] == ["lora_bridge"] * 2


def check_a_run_of_gpt_oss_for_vllm(folder):
    whole_run(folder, "gpt_oss", "vllm", "per_expert")


def check_a_run_of_gpt_oss_for_sglang(folder):
    whole_run(folder, "gpt_oss", "sglang", "shared_outer")


def check_a_run_of_qwen3_moe_for_vllm(folder):
    whole_run(folder, "qwen3_moe", "vllm", "per_expert")


def check_a_run_that_adapts_only_experts(folder):
    whole_run(folder, "qwen3_moe", "sglang", "per_expert", "experts")
