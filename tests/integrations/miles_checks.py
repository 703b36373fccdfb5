"""Checks a LoRA run in miles on two ranks, at TP2 + EP2. miles' real functions run if a checkout is named."""

import os
import warnings
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.distributed import finalize_model_grads
from megatron.core.transformer.enums import AttnBackend
from megatron.core.utils import get_model_config

from lora_bridge import LoraSpec
from lora_bridge.adapters.sharding import Sharding
from lora_bridge.integrations.miles import install
from lora_bridge.models.megatron.checkpointing import unwrapped
from tests.integrations import host_trainer, oracle
from tests.integrations.bridge_checks import ALPHA, RANK, save_sharded, train_alone
from tests.integrations.host_trainer import forward, refused, train
from tests.tiny_models import VOCABULARY, randomise_b, tiny_model

miles = import_module(
    f"tests.integrations.miles_{'real' if os.environ.get('LORA_BRIDGE_MILES_CHECKOUT') else 'replay'}"
)
miles.register()


def arguments(folder, family, **changes):
    """Returns miles' parsed arguments, as far as its LoRA functions read them."""
    path = host_trainer.base_folder(folder, family)
    unset = "exclude_modules lora_adapter_path q_lora_rank virtual_pipeline_model_parallel_size recompute_modules"
    off = "bf16 fp16 offload_train load_main_params_from_ckpt gradient_accumulation_fusion distribute_saved_activations"
    values = dict.fromkeys(unset.split()) | dict.fromkeys(off.split(), False)
    values |= {f"{kind}_parallel_size": 2 for kind in ("tensor_model", "expert_model")}
    values |= {f"{kind}_parallel_size": 1 for kind in ("pipeline_model", "expert_tensor", "context")}
    values |= {
        "hf_checkpoint": path,
        "load": path,
        "save": str(Path(folder, f"miles-{family}")),
        "megatron_to_hf_mode": "bridge",
        "lora_rank": RANK,
        "lora_alpha": ALPHA,
        "lora_dropout": 0.0,
        "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        "sequence_parallel": True,
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
        "attention_backend": AttnBackend.auto,
        "optimizer": "adam",
        "accumulate_allreduce_grads_in_fp32": True,
        "update_weight_buffer_size": 4096,
        "vocab_size": VOCABULARY,
    }
    return Namespace(**values | changes)


def start(args, context=None):
    """Starts a run in miles' order: the plugin, the model, the optimizer, and then the weights."""
    install(args)
    model = miles.build(args, torch.bfloat16 if args.bf16 else torch.float32)
    optimizer = host_trainer.optimizer_for(model)

    def finalize(*args, **kwargs):
        miles.reduce_marked_lora_grads(args[0])
        finalize_model_grads(*args, **kwargs)

    get_model_config(model[0]).finalize_model_grads_func = finalize
    return model, optimizer, miles.load(args, model, optimizer, context or {})


def whole_run(folder, family, spec, **flags):
    """Trains, swaps in the reference, syncs the adapter and the base, saves, and resumes at two layouts."""
    args = arguments(folder, family, **flags)
    model, optimizer, _ = start(args)
    weights = miles.weight_swapper(args, model)
    weights.backup("ref")
    randomise_b(model)
    expected = train_alone(family, LoraSpec(rank=RANK, alpha=ALPHA, **spec), range(6))
    oracle.assert_same_steps(train(model, optimizer, range(3)), expected[:3])
    trained, base = forward(model), oracle.token_losses(tiny_model(family))
    weights.backup("actor")
    weights.restore("ref")
    oracle.assert_same(forward(model), base)
    weights.restore("actor")

    tensors = miles.stream(args, model, "lora")
    served = oracle.from_adapter_stream(family, tensors, "sglang", RANK, ALPHA)
    oracle.assert_computes(served, trained)
    copies = len(tensors["model.layers.0.mlp.experts.gate_up_proj.lora_A.weight"])
    assert copies == (1 if flags.get("experts_shared_outer_loras") else 4)
    unmerged = oracle.from_checkpoint_tensors(family, miles.stream(args, model, "base"))
    oracle.assert_computes(unmerged, base)

    miles.save(args, 3, model, optimizer)
    flags["lora_adapter_path"] = str(Path(args.save, "iter_0000003", "adapter"))
    model, optimizer, iteration = start(arguments(folder, family, **flags))
    assert iteration == 3
    oracle.assert_same_steps(train(model, optimizer, range(3, 6)), expected[3:])
    model, _, _ = start(arguments(folder, family, **flags, tensor_model_parallel_size=1, sequence_parallel=False))
    oracle.assert_same(forward(model), trained)
    oracle.assert_differs(trained, base)


def check_resuming_in_bfloat16(folder):
    """The optimizer steps fp32 copies of the factors, which a resumed run needs too."""
    flags = {"bf16": True, "save": str(Path(folder, "miles-bfloat16"))}
    model, optimizer, _ = start(args := arguments(folder, "qwen3_moe", **flags))
    before = forward(model)
    train(model, optimizer, range(3))
    miles.save(args, 3, model, optimizer)
    trained, expected = forward(model), train(model, optimizer, range(3, 6))
    flags["lora_adapter_path"] = str(Path(args.save, "iter_0000003", "adapter"))
    model, optimizer, _ = start(arguments(folder, "qwen3_moe", **flags))
    oracle.assert_same_steps(train(model, optimizer, range(3, 6)), expected)

    model, optimizer, _ = start(
        arguments(folder, "qwen3_moe", **flags, tensor_model_parallel_size=1, sequence_parallel=False)
    )
    loaded = forward(model)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    train(model, optimizer, [0])  # A step of size 0 would undo the load if the fp32 copies were stale.
    oracle.assert_same(forward(model), loaded)
    oracle.assert_differs(trained, before)


def check_loading_with_another_alpha_or_target(folder):
    """Shapes cannot show these changes: k_proj and v_proj have factors of one shape, whatever the alpha."""
    flags = {"target_modules": ["k_proj"], "save": str(Path(folder, "miles-other_settings"))}
    model, optimizer, _ = start(args := arguments(folder, "qwen3_moe", **flags))
    base = forward(model)
    randomise_b(model)
    train(model, optimizer, [0])
    miles.save(args, 1, model, optimizer)
    trained, flags["lora_adapter_path"] = forward(model), str(Path(args.save, "iter_0000001", "adapter"))
    model, _, iteration = start(arguments(folder, "qwen3_moe", **flags, lora_alpha=2 * ALPHA))
    oracle.assert_same(forward(model), trained)
    oracle.assert_differs(trained, base)
    assert iteration == 0
    with refused("_proj"):
        start(arguments(folder, "qwen3_moe", **flags | {"target_modules": ["v_proj"]}))


def check_a_base_from_a_megatron_checkpoint(folder):
    """`--load` names a Megatron checkpoint. Megatron-LM's loader needs all its flags, so only its core is called."""
    path = Path(folder, "miles-base")
    _, plain = host_trainer.build(host_trainer.base_folder(folder, "qwen3"), None)
    save_sharded(unwrapped(plain[0]).sharded_state_dict(), path)
    (path / "latest_checkpointed_iteration.txt").touch()

    def load(ddp_model, checkpointing_context, **_):
        chunk = unwrapped(ddp_model[0])
        chunk.load_state_dict(dist_checkpointing.load(chunk.sharded_state_dict(), str(path)))
        return 0, 0

    with mock.patch.object(
        import_module("miles.backends.megatron_utils.checkpoint"), "_load_checkpoint_megatron", load
    ):
        args = arguments(folder, "qwen3", load=str(path), expert_model_parallel_size=1)
        base = oracle.token_losses(tiny_model("qwen3"))
        oracle.assert_same(forward(start(args)[0]), base)
        model, _, _ = start(args, with_local_checkpoint(-1))
        oracle.assert_same(forward(model), base)
        randomise_b(model)
        trained, path = forward(model), Path(folder, "miles-peer")  # This is the state that a peer would send.
        save_sharded(unwrapped(model[0]).sharded_state_dict(), path)
        oracle.assert_same(forward(start(args, with_local_checkpoint(3))[0]), trained)
    oracle.assert_differs(trained, base)


def with_local_checkpoint(iteration):
    """Returns a checkpointing context that holds `iteration` in memory, or nothing if that is -1."""
    return {"local_checkpoint_manager": SimpleNamespace(find_latest=lambda: iteration)}


def check_reloadable_groups(folder):
    """miles wraps each process group, so that it can free it while rollouts run."""
    x = torch.full((2, 3), dist.get_rank() + 1.0, dtype=torch.bfloat16, requires_grad=True)
    with (
        miles.reloadable_group() as group,
        warnings.catch_warnings(action="error"),
        mock.patch.object(dist, "reduce_scatter", wraps=dist.reduce_scatter) as reduce_scatter,
    ):
        whole = Sharding("out", "sequence", group).exchange_activation(x)
        whole.sum().backward()
    assert whole[:, 0].tolist() == [1, 1, 2, 2]
    assert x.grad.tolist() == [[2] * 3] * 2
    assert reduce_scatter.call_args.args[0].dtype == torch.float32


def check_refusals(folder):
    mistakes = {
        "--lora-rank": {"lora_rank": 0},
        "--megatron-to-hf-mode bridge": {"megatron_to_hf_mode": "raw"},
        "--multi-lora-n-adapters": {"multi_lora_n_adapters": 2},
        "Use --lora-alpha": {"lora_bridge": {"alpha": 1}},
        "conflicts": {"lora_bridge": {"experts": "per_expert"}, "experts_shared_outer_loras": True},
        "on to SGLang": {"target_modules": ["attention"]},
        "are all targets": {"target_modules": ["down_proj"]},
        "nowhere": {"lora_adapter_path": str(Path(folder, "nowhere"))},
    }
    for words, flags in mistakes.items():
        with refused(words):
            start(arguments(folder, "qwen3_moe", **flags))
    lora_utils = import_module("miles.backends.megatron_utils.lora_utils")
    with mock.patch.object(lora_utils, "create_lora_instance", new=abs), refused("has moved"):
        start(arguments(folder, "qwen3_moe"))


def check_the_rocm_fallback_is_installed(folder):
    with mock.patch("lora_bridge.integrations.miles.install_rocm_fallback") as fallback:
        install(arguments(folder, "qwen3_moe"))
    assert fallback.called


def check_a_run_of_gpt_oss_with_shared_outer_factors(folder):
    whole_run(folder, "gpt_oss", {"experts": "shared_outer"}, experts_shared_outer_loras=True)


def check_a_run_with_megatrons_target_names(folder):
    spec = {"targets": ["q_proj", "experts"], "expert_rank": "top_k"}
    targets = ["q_proj", "*.mlp.experts.linear_fc1", "linear_fc2"]
    whole_run(folder, "qwen3_moe", spec, target_modules=targets, lora_bridge={"expert_rank": "top_k"})


def check_a_run_that_adapts_only_experts(folder):
    whole_run(folder, "qwen3_moe", {"targets": ["experts"]}, target_modules=["gate_proj", "up_proj", "down_proj"])
