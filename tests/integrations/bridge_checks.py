"""Run on two ranks, against whichever Megatron-Bridge is installed.

`errors` are relative and must be tiny; `effects` must be large, or the comparison would prove nothing.
"""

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
from lora_bridge.integrations.megatron_bridge.stream import receiver_of, set_receiver
from lora_bridge.models.adapted import get_weights
from lora_bridge.models.megatron.checkpointing import unwrapped
from tests.engines.megatron import training
from tests.engines.megatron.layouts import OVERLAP, Layout
from tests.integrations import oracle, trainer
from tests.integrations.trainer import base_folder, build, forward, optimizer_for, refusal, train
from tests.tiny_models import randomise_b, relative_error, tiny_model, worst_error

RANK, ALPHA = 3, 5


def train_alone(family, spec, steps):
    """torch's own AdamW on the transformers model: the loss and the gradient's norm of each step."""
    model = inject(tiny_model(family), spec)
    randomise_b(model)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, results = torch.optim.AdamW(parameters, trainer.LR, eps=trainer.EPS, weight_decay=0), []
    for step in steps:
        optimizer.zero_grad()
        loss = oracle.token_losses.__wrapped__(model, step).mean()
        loss.backward()
        results.append([loss.item(), torch.nn.utils.clip_grad_norm_(parameters, trainer.MAX_NORM).item()])
        optimizer.step()
    return torch.tensor(results)


def step_error(actual, expected):
    return float((actual / expected - 1).abs().max())


def exports(folder, family, options, **layout):
    lora = LoRA(dim=RANK, alpha=ALPHA, **options)
    bridge, model = build(base_folder(folder, family), lora, **layout)
    base, errors = oracle.token_losses(tiny_model(family)), {}
    configs = [module.config for module in model[0].modules() if hasattr(module, "config")]
    errors["fused activation"] = float(any(getattr(config, "bias_activation_fusion", False) for config in configs))
    errors["base loaded after wrapping"] = relative_error(forward(model), base)
    before = trainer.base_state(model)
    randomise_b(model)
    spec = LoraSpec(rank=RANK, alpha=ALPHA, **{key.replace("_modules", "s"): value for key, value in options.items()})
    errors["three steps"] = step_error(
        train(model, optimizer_for(model), range(3)), train_alone(family, spec, range(3))
    )

    received = {}  # before any forward pass, which would finish an overlapped gather
    for format in ("bridge", "vllm") if "router" in lora.target_modules else ("bridge", "vllm", "sglang"):
        set_receiver(model, replace(receiver_of(model), format=format))
        tensors = dict(bridge.export_adapter_weights(model, show_progress=False))
        received[format] = oracle.from_adapter_stream(family, tensors, format, RANK, ALPHA)
    export = partial(bridge.export_hf_weights, model, show_progress=False)
    received["merged"] = oracle.from_checkpoint_tensors(family, dict(export()))
    path = Path(folder, f"adapter-{family}-{len(layout)}")
    bridge.save_hf_adapter(model, path, lora)
    received["PEFT"] = oracle.from_peft_folder(family, path)
    trained = forward(model)
    errors |= {name: relative_error(oracle.token_losses(theirs), trained) for name, theirs in received.items()}

    unmerged = oracle.from_checkpoint_tensors(family, dict(export(merge_adapter_weights=False)))
    errors["unmerged"] = relative_error(oracle.token_losses(unmerged), base)
    with lora.disable_adapter(model):
        errors["disabled"] = relative_error(forward(model), base)
    errors["enabled again"] = relative_error(forward(model), trained)
    errors["base weights changed"] = trainer.count_changed(before, model)
    return {"errors": errors, "effects": {"adapter": relative_error(trained, base)}}


@cache
def bridges_checkpointing():
    """It imports NVIDIA's modelopt, for quantised models alone. Where that is absent, a placeholder serves."""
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


def resharding(folder, family, options, first, *others):
    """Saved after two steps at one layout, and continued for two more at each of the others."""
    base, path = base_folder(folder, family), Path(folder, f"sharded-{family}-{len(options)}-{len(first)}")
    _, model = build(base, lora := LoRA(dim=RANK, alpha=ALPHA, **options), **first)
    randomise_b(model)
    train(model, optimizer := optimizer_for(model), range(2))
    state, saved = sharded_state(model, lora, optimizer, is_loading=False), get_weights(model)
    errors = {"base tensors saved": sum(".adapter." not in key for key in state["model"])}
    save_sharded(state, path)
    expected = train(model, optimizer, range(2, 5))
    for layout in others:
        _, model = build(base, lora := LoRA(dim=RANK, alpha=ALPHA, seed=7, **options), **layout)
        load_peft_adapter_checkpoint([unwrapped(model[0])], path, lora)
        errors[f"unequal factors at {layout}"] = float(worst_error(get_weights(model), saved) > 0)
        optimizer = optimizer_for(model)
        loaded = dist_checkpointing.load(sharded_state(model, lora, optimizer, is_loading=True), str(path))
        optimizer.load_state_dict(loaded["optimizer"])
        errors[f"next steps at {layout}"] = step_error(train(model, optimizer, range(2, 5)), expected)
    return {"errors": errors}


def base_checkpoint(folder):
    """One without adapter keys, into a model that has adapters. Also: Bridge's own adapters stay Bridge's."""
    base, path, errors = base_folder(folder, "qwen3_moe"), Path(folder, "base-checkpoint"), {}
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
        errors[f"{name}: adapter changed"] = worst_error(get_weights(model), weights)
        with LoRA().disable_adapter(model):
            errors[name] = relative_error(forward(model), oracle.token_losses(tiny_model("qwen3_moe")))
    return {"errors": errors}


def other_adapters(folder):
    install()
    hooked = AutoBridge.export_adapter_weights
    install()
    bridge, model = build(base_folder(folder, "qwen3"), BridgesLoRA(dim=4, alpha=8, lora_B_init_method="xavier"), tp=2)
    ours, theirs = (dict(export(bridge, model)) for export in (AutoBridge.export_adapter_weights, hooked.__wrapped__))
    merged = oracle.from_checkpoint_tensors("qwen3", dict(bridge.export_hf_weights(model, show_progress=False)))
    errors = {
        "hooked twice": float(AutoBridge.export_adapter_weights is not hooked),
        "adapter": float(list(ours) != list(theirs) or not all(torch.equal(ours[k], theirs[k]) for k in theirs)),
        "merged": relative_error(oracle.token_losses(merged), forward(model)),
    }
    base = oracle.token_losses(tiny_model("qwen3"))
    return {"errors": errors, "effects": {"adapter": relative_error(forward(model), base)}}


def half_precision(folder):
    """The host casts the factors with the base, and its optimizer keeps the fp32 copies. The router has a bias."""
    router = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    lora, base = LoRA(dim=RANK, alpha=ALPHA), base_folder(folder, "qwen3_moe")
    bridge, model = build(base, lora, tp=2, ep=2, dtype=torch.bfloat16, load=False, **router)
    before = trainer.base_state(model)
    losses = train(model, optimizer_for(model), [0, 0, 0])[:, 0]
    dtypes = {tensor.dtype for _, tensor in bridge.export_adapter_weights(model, show_progress=False)}
    errors = {"base or bias changed": trainer.count_changed(before, model), "dtype": float(dtypes != {torch.bfloat16})}
    return {"errors": errors, "effects": {"learning": float(losses[0] - losses[2])}}


def the_object(folder):
    base, lora = base_folder(folder, "qwen3_moe"), LoRA()
    lora.dim, lora.target_modules = 2, ["linear_qkv"]  # as Bridge's recipes do
    bridge, model = build(base, lora, ep=2)
    tensors = dict(bridge.export_adapter_weights(model, show_progress=False))
    save_adapter(model, Path(folder, "start"))
    _, warm = build(base, replace(lora, seed=1, init_from=str(Path(folder, "start"))), ep=2)
    described = ConfigContainer._convert_value_to_dict(lora)
    facts = {
        "a peft_scheme": isinstance(lora, PEFT),  # all that a recipe asks of one
        "fields changed later": len(tensors) == 12 and all(2 in tensor.shape for tensor in tensors.values()),
        "params_to_save": len(lora.params_to_save) == 4 and all(map(lora.adapter_key_filter, lora.params_to_save)),
        "init_from": worst_error(*({k: replace(f, b=f.a) for k, f in get_weights(m).items()} for m in (warm, model)))
        == 0,
        "run_config.yaml": instantiate({k: v for k, v in described.items() if k != "params_to_save"}).dim == 2,
    }
    on_meta = torch.nn.Linear(2, 2, device="meta")
    refusals = {
        "init_model_with_meta_device": refusal(lambda: LoRA()([on_meta])),
        "already wrapped in DDP": refusal(lambda: LoRA()(build(base, None, load=False)[1])),
        "export_format must be": refusal(lambda: LoRA(export_format="tgi")),
        "exclude_modules": refusal(lambda: bridge.export_adapter_weights(model, exclude_adapter_base_prefixes=["d"])),
    }
    with mock.patch.object(type(bridge.hf_pretrained.state.source), "get_all_keys", return_value=["backbone.weight"]):
        refusals["under another name"] = refusal(lambda: bridge.save_hf_adapter(model, Path(folder, "lost"), lora))
    return {"errors": {name: float(not fact) for name, fact in facts.items()}, "refusals": refusals}


def between_engines(folder):
    """Megatron, then transformers, then Megatron again, each from the last one's files and optimizer state."""
    layout = Layout(2, "gpt_oss", {"tp": 2, "ep": 2})
    settings, current, errors = training.engine_settings(layout), training.megatron_engine(layout), {}
    for step in range(2):
        training.train_step(current, step)
    for name, steps in (("on transformers", (2, 3)), ("back on Megatron", (4, 5))):
        path = Path(folder, f"engines-{steps[0]}" + f"-{dist.get_rank()}" * (name != "on transformers"))
        save_adapter(current.chunks, path)
        state = current.optimizer_state()
        expected = torch.tensor([training.train_step(current, step) for step in steps])
        load = partial(load_adapter, path=path)
        if name == "on transformers":
            current = TransformersEngine(training.reference_model(layout), load, settings, alone=True)
        else:
            current = MegatronEngine(training.megatron_chunks(layout), load, settings, MegatronSettings(tp=2, ep=2))
        current.load_optimizer_state(state)
        errors[name] = step_error(torch.tensor([training.train_step(current, step) for step in steps]), expected)
    return {"errors": errors}


_WITH_ROUTER = {"target_modules": ["all-linear", "router"]}
_SEQUENTIAL = {"moe_grouped_gemm": False}
CHECKS = {
    "exports-gpt_oss-tp2-ep2": lambda f: exports(f, "gpt_oss", {"expert_rank": 2, "rslora": True}, tp=2, ep=2),
    "exports-qwen3_moe-tp2-etp2": lambda f: exports(f, "qwen3_moe", {"experts": "shared_outer"}, tp=2, etp=2),
    "exports-qwen3_moe-dp2-overlap": lambda f: exports(f, "qwen3_moe", _WITH_ROUTER, ddp=OVERLAP),
    "exports-qwen3-pp2-last_stage_only": lambda f: exports(f, "qwen3", {"target_modules": ["layers.1.*"]}, pp=2),
    "resharding-gpt_oss": lambda f: resharding(
        f, "gpt_oss", {**_WITH_ROUTER, "experts": "shared_outer"}, {"tp": 2, "ep": 2}, {"pp": 2}, {}
    ),
    "resharding-qwen3_moe": lambda f: resharding(
        f, "qwen3_moe", {"exclude_modules": ["layers.0.self_attn.*"]}, {"tp": 2, "etp": 2}, {"ep": 2, **_SEQUENTIAL}
    ),
    "resharding-qwen3": lambda f: resharding(f, "qwen3", {}, {}, {"tp": 2}),
    "resharding-experts_only": lambda f: resharding(
        f, "qwen3_moe", {"target_modules": ["experts"]}, {"ep": 2}, {}, {"pp": 2}
    ),
    "base_checkpoint": base_checkpoint,
    "other_adapters": other_adapters,
    "half_precision": half_precision,
    "the_object": the_object,
    "between_engines": between_engines,
}
