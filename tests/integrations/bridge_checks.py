"""Checks our `LoRA` in whichever Megatron-Bridge is installed. Each check runs on two ranks that share a folder."""

import sys
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from megatron.bridge import AutoBridge
from megatron.bridge.peft.base import PEFT
from megatron.bridge.peft.lora import LoRA as BridgesLoRA
from megatron.bridge.peft.utils import load_peft_adapter_checkpoint
from megatron.bridge.training.config import ConfigContainer
from megatron.bridge.utils.instantiate_utils import instantiate
from megatron.core import dist_checkpointing, parallel_state

from lora_bridge import LoraSpec, inject, load_adapter, save_adapter
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.megatron.engine import MegatronEngine
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.integrations.megatron_bridge import LoRA, base_only, install
from lora_bridge.integrations.megatron_bridge.stream import export_target_of, set_export_target
from lora_bridge.models.adapted import get_weights
from lora_bridge.models.megatron.checkpointing import unwrapped
from tests.engines.megatron import training
from tests.engines.megatron.layouts import OVERLAP, Layout
from tests.integrations import host_trainer, oracle
from tests.integrations.host_trainer import base_folder, build, forward, optimizer_for, refused, train
from tests.tiny_models import randomise_b, tiny_model, worst_error

RANK = 3
ALPHA = 5
WITH_ROUTER = {"target_modules": ["all-linear", "router"]}


def train_alone(family, spec, steps):
    """Trains the transformers model with torch's AdamW. Returns the loss and the gradient's norm of each step."""
    model = inject(tiny_model(family), spec)
    randomise_b(model)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, results = torch.optim.AdamW(parameters, host_trainer.LR, eps=host_trainer.EPS, weight_decay=0), []
    for step in steps:
        optimizer.zero_grad()
        loss = oracle.token_losses.__wrapped__(model, step).mean()
        loss.backward()
        results.append([loss.item(), torch.nn.utils.clip_grad_norm_(parameters, host_trainer.MAX_NORM).item()])
        optimizer.step()
    return torch.tensor(results)


def train_and_export(folder, family, options, **layout):
    """Trains for three steps, and requires every kind of export to compute what the trained model does."""
    lora = LoRA(dim=RANK, alpha=ALPHA, **options)
    bridge, model = build(base_folder(folder, family), lora, **layout)
    base = oracle.token_losses(tiny_model(family))
    configs = [module.config for module in model[0].modules() if hasattr(module, "config")]
    assert not any(getattr(config, "bias_activation_fusion", False) for config in configs)
    oracle.assert_same(forward(model), base)
    before = host_trainer.base_state(model)
    randomise_b(model)
    spec = LoraSpec(rank=RANK, alpha=ALPHA, **{key.replace("_modules", "s"): value for key, value in options.items()})
    oracle.assert_same_steps(train(model, optimizer_for(model), range(3)), train_alone(family, spec, range(3)))

    received = {}  # before any forward pass, which would finish an overlapped gather
    for format in ("bridge", "vllm") if "router" in lora.target_modules else ("bridge", "vllm", "sglang"):
        set_export_target(model, replace(export_target_of(model), format=format))
        tensors = dict(bridge.export_adapter_weights(model, show_progress=False))
        received[format] = oracle.from_adapter_stream(family, tensors, format, RANK, ALPHA)
    export = partial(bridge.export_hf_weights, model, show_progress=False)
    received["merged"] = oracle.from_checkpoint_tensors(family, dict(export()))
    path = Path(folder, "adapter")
    bridge.save_hf_adapter(model, path, lora)
    received["PEFT"] = oracle.from_peft_folder(family, path)
    trained = forward(model)
    for consumers_model in received.values():
        oracle.assert_computes(consumers_model, trained)

    unmerged = oracle.from_checkpoint_tensors(family, dict(export(merge_adapter_weights=False)))
    oracle.assert_computes(unmerged, base)
    with lora.disable_adapter(model):
        oracle.assert_same(forward(model), base)
    oracle.assert_same(forward(model), trained)
    assert host_trainer.count_changed(before, model) == 0
    oracle.assert_differs(trained, base)


@cache
def bridges_checkpointing():
    """Imports Bridge's checkpointing. It needs NVIDIA's modelopt only for quantised models, so a mock may serve."""
    absent = [] if find_spec("modelopt") else ["modelopt", "modelopt.torch.opt.plugins"]
    sys.modules.update(dict.fromkeys(absent, mock.MagicMock()))
    try:
        return import_module("megatron.bridge.training.checkpointing")
    finally:
        for name in absent:
            del sys.modules[name]


def sharded_state(model, lora, optimizer, *, is_loading):
    metadata = {"distrib_optim_sharding_type": "fully_reshardable", "chained_optim_avoid_prefix": True}
    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = {"model": unwrapped(model[0]).sharded_state_dict(metadata=metadata)}
    state["optimizer"] = optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
    return bridges_checkpointing().apply_peft_adapter_filter_to_state_dict(state, lora)


def save_sharded(state, path):
    path.mkdir(exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(state, str(path))


def save_and_reshard(folder, family, options, first, *others):
    """Saves after two steps at the first layout, and continues for three more at each of the others."""
    base, path = base_folder(folder, family), Path(folder, "sharded")
    _, model = build(base, lora := LoRA(dim=RANK, alpha=ALPHA, **options), **first)
    randomise_b(model)
    train(model, optimizer := optimizer_for(model), range(2))
    state, saved = sharded_state(model, lora, optimizer, is_loading=False), get_weights(model)
    assert [key for key in state["model"] if ".adapter." not in key] == []
    save_sharded(state, path)
    expected = train(model, optimizer, range(2, 5))
    for layout in others:
        _, model = build(base, lora := LoRA(dim=RANK, alpha=ALPHA, seed=7, **options), **layout)
        load_peft_adapter_checkpoint([unwrapped(model[0])], path, lora)
        assert worst_error(get_weights(model), saved) == 0, layout
        optimizer = optimizer_for(model)
        loaded = dist_checkpointing.load(sharded_state(model, lora, optimizer, is_loading=True), str(path))
        optimizer.load_state_dict(loaded["optimizer"])
        oracle.assert_same_steps(train(model, optimizer, range(2, 5)), expected)


def check_a_checkpoint_of_the_base_loads_under_adapters(folder):
    base = base_folder(folder, "qwen3_moe")
    path = Path(folder, "base-checkpoint")
    save_sharded(unwrapped(build(base, None, ep=2)[1][0]).sharded_state_dict(), path)
    for name in ("base_only", "lenient"):
        _, model = build(base, LoRA(dim=RANK), tp=2, etp=2, load=False)
        weights, chunk = randomise_b(model), unwrapped(model[0])
        if name == "base_only":
            with base_only(model):
                chunk.load_state_dict(dist_checkpointing.load(chunk.sharded_state_dict(), str(path)), strict=False)
        else:
            loaded = dist_checkpointing.load(chunk.sharded_state_dict(), str(path), strict="log_unexpected")
            chunk.load_state_dict(loaded, strict=False)
        assert worst_error(get_weights(model), weights) == 0, name
        with LoRA().disable_adapter(model):
            oracle.assert_same(forward(model), oracle.token_losses(tiny_model("qwen3_moe")))


def check_bridges_own_adapters_export_as_before(folder):
    install()
    hooked = AutoBridge.export_adapter_weights
    install()
    bridge, model = build(base_folder(folder, "qwen3"), BridgesLoRA(dim=4, alpha=8, lora_B_init_method="xavier"), tp=2)
    ours, theirs = (dict(export(bridge, model)) for export in (AutoBridge.export_adapter_weights, hooked.__wrapped__))
    merged = oracle.from_checkpoint_tensors("qwen3", dict(bridge.export_hf_weights(model, show_progress=False)))
    assert AutoBridge.export_adapter_weights is hooked
    assert list(ours) == list(theirs)
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs)
    oracle.assert_computes(merged, forward(model))
    oracle.assert_differs(forward(model), oracle.token_losses(tiny_model("qwen3")))


def check_bfloat16_training_leaves_the_base_and_the_routers_bias(folder):
    """The host casts the factors with the base, and its optimizer keeps the fp32 copies."""
    router = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    lora, base = LoRA(dim=RANK, alpha=ALPHA), base_folder(folder, "qwen3_moe")
    bridge, model = build(base, lora, tp=2, ep=2, dtype=torch.bfloat16, load=False, **router)
    before = host_trainer.base_state(model)
    losses = train(model, optimizer_for(model), [0, 0, 0])[:, 0]
    dtypes = {tensor.dtype for _, tensor in bridge.export_adapter_weights(model, show_progress=False)}
    assert host_trainer.count_changed(before, model) == 0
    assert dtypes == {torch.bfloat16}
    assert losses[0] - losses[2] > 1e-3


def check_the_lora_object_serves_bridges_recipes(folder):
    base, lora = base_folder(folder, "qwen3_moe"), LoRA()
    lora.dim, lora.target_modules = 2, ["linear_qkv"]  # as Bridge's recipes do
    bridge, model = build(base, lora, ep=2)
    tensors = dict(bridge.export_adapter_weights(model, show_progress=False))
    save_adapter(model, Path(folder, "start"))
    _, warm = build(base, replace(lora, seed=1, init_from=str(Path(folder, "start"))), ep=2)
    described = ConfigContainer._convert_value_to_dict(lora)
    assert isinstance(lora, PEFT)  # A recipe asks nothing more of its peft_scheme.
    assert len(tensors) == 12
    assert all(2 in tensor.shape for tensor in tensors.values())
    assert len(lora.params_to_save) == 4
    assert all(map(lora.adapter_key_filter, lora.params_to_save))
    warm_start, saved = get_weights(warm), get_weights(model)
    assert warm_start.keys() == saved.keys()
    assert all(torch.equal(warm_start[name].a, saved[name].a) for name in saved)
    assert instantiate({key: value for key, value in described.items() if key != "params_to_save"}).dim == 2


def check_refusals(folder):
    base = base_folder(folder, "qwen3_moe")
    with refused("init_model_with_meta_device"):
        LoRA()([torch.nn.Linear(2, 2, device="meta")])
    with refused("already wrapped in DDP"):
        LoRA()(build(base, None, load=False)[1])
    with refused("export_format must be"):
        LoRA(export_format="tgi")
    bridge, model = build(base, lora := LoRA(dim=2), ep=2)
    with refused("exclude_modules"):
        bridge.export_adapter_weights(model, exclude_adapter_base_prefixes=["d"])
    source = type(bridge.hf_pretrained.state.source)
    with mock.patch.object(source, "get_all_keys", return_value=["backbone.weight"]), refused("under another name"):
        bridge.save_hf_adapter(model, Path(folder, "lost"), lora)


def check_a_run_moves_between_engines(folder):
    """Trains on Megatron, transformers and Megatron again, each from the last one's files and optimizer state."""
    layout = Layout(2, "gpt_oss", {"tp": 2, "ep": 2})
    settings = training.engine_settings(layout)
    model = training.megatron_chunks(layout)
    engine = training.megatron_engine(layout, model)
    for step in range(2):
        training.train_step(engine, step)
    for name, steps in (("transformers", (2, 3)), ("megatron", (4, 5))):
        # Every rank writes its own copy of a transformers model's adapter.
        path = Path(folder, f"for-{name}" if name == "transformers" else f"for-{name}-{dist.get_rank()}")
        save_adapter(model, path)
        state = engine.optimizer_state()
        expected = torch.tensor([training.train_step(engine, step) for step in steps])
        if name == "transformers":
            model = load_adapter(training.reference_model(layout), path)
            engine = TransformersEngine(model, settings)
        else:
            model = load_adapter(training.megatron_chunks(layout), path)
            engine = MegatronEngine(model, settings, MegatronSettings(tp=2, ep=2))
        engine.load_optimizer_state(state)
        oracle.assert_same_steps(torch.tensor([training.train_step(engine, step) for step in steps]), expected)


def check_exports_of_gpt_oss_at_tp2_ep2(folder):
    train_and_export(folder, "gpt_oss", {"expert_rank": 2, "rslora": True}, tp=2, ep=2)


def check_exports_of_shared_outer_factors_at_tp2_etp2(folder):
    train_and_export(folder, "qwen3_moe", {"experts": "shared_outer"}, tp=2, etp=2)


def check_exports_with_an_overlapped_parameter_gather(folder):
    train_and_export(folder, "qwen3_moe", WITH_ROUTER, ddp=OVERLAP)


def check_exports_when_only_the_last_stage_is_adapted(folder):
    train_and_export(folder, "qwen3", {"target_modules": ["layers.1.*"]}, pp=2)


def check_resharding_gpt_oss(folder):
    save_and_reshard(folder, "gpt_oss", {**WITH_ROUTER, "experts": "shared_outer"}, {"tp": 2, "ep": 2}, {"pp": 2}, {})


def check_resharding_from_grouped_to_sequential_experts(folder):
    options = {"exclude_modules": ["layers.0.self_attn.*"]}
    save_and_reshard(folder, "qwen3_moe", options, {"tp": 2, "etp": 2}, {"ep": 2, "moe_grouped_gemm": False})


def check_resharding_a_dense_model(folder):
    save_and_reshard(folder, "qwen3", {}, {}, {"tp": 2})


def check_resharding_when_only_experts_are_adapted(folder):
    save_and_reshard(folder, "qwen3_moe", {"target_modules": ["experts"]}, {"ep": 2}, {}, {"pp": 2})
