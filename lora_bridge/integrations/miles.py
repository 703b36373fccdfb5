"""Our adapters in miles, turned on by `--custom-megatron-init-path lora_bridge.integrations.miles.install`."""

import json
import logging
import re
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig

from lora_bridge.distributed import gather_objects
from lora_bridge.errors import UserError
from lora_bridge.formats.reading import read_adapter
from lora_bridge.integrations.hooks import first_defined, intercept
from lora_bridge.integrations.megatron_bridge.lora import HostedLoRA, check_options
from lora_bridge.integrations.megatron_bridge.stream import ExportTarget
from lora_bridge.models import adapted
from lora_bridge.models.megatron.checkpointing import base_only, is_adapted
from lora_bridge.vendors import install_rocm_fallback

__all__ = ["install"]

_PACKAGE = "miles.backends.megatron_utils"
# Where miles looks `create_lora_instance` up, newest layout first. `lora.bridge` has it only where it imports it early.
_FACTORIES = [f"{_PACKAGE}.{module}:create_lora_instance" for module in ("lora.bridge", "lora.utils", "lora_utils")]
# Fields of our LoRA that miles has flags for, or that do not apply, and what to use in place of each.
_FLAGS = {
    "dim": "--lora-rank",
    "alpha": "--lora-alpha",
    "dropout": "--lora-dropout",
    "target_modules": "--target-modules",
    "exclude_modules": "--exclude-modules",
    "init_from": "--lora-adapter-path",
    "export_format": "`lora-bridge export` afterwards: miles serves with SGLang",
}
_GROUPS = ("attention", "mlp", "experts", "router")
_EXPERT_HALF = re.compile(r"(?<=\.experts\.linear_fc1)_(gate|up)$")
_PLANS_FILE = "lora_bridge_v1_plans.json"

_logger = logging.getLogger(__name__)


def install(args: Namespace) -> None:
    """Hooks how miles makes, saves and loads adapters. miles calls it in each trainer, before building the model."""
    if args.lora_rank <= 0:
        raise UserError("lora_bridge needs --lora-rank, or miles trains every weight.")
    if args.megatron_to_hf_mode != "bridge":
        raise UserError("lora_bridge needs --megatron-to-hf-mode bridge.")
    if getattr(args, "multi_lora_n_adapters", 0):
        raise UserError("lora_bridge trains one adapter. Drop --multi-lora-n-adapters.")
    _lora(args, getattr(args, "hf_lora_targets", None))  # refuses bad settings now
    intercept(first_defined(_FACTORIES), ["args"], _create_lora_instance)
    intercept(f"{_PACKAGE}.checkpoint:_load_checkpoint_megatron", ["ddp_model", "checkpointing_context"], _load_base)
    intercept(f"{_PACKAGE}.checkpoint:save_lora_checkpoint", ["model", "save_dir", "optimizer"], _save)
    intercept(f"{_PACKAGE}.checkpoint:load_lora_adapter", ["model", "adapter_path", "optimizer"], _load)
    install_rocm_fallback()


def _create_lora_instance(original: Callable[..., Any], call: dict[str, Any]) -> HostedLoRA:
    # For canonical_lora, later miles always names both halves of the experts' gate_up_proj. Here they are one matrix.
    targets = [_EXPERT_HALF.sub("", name) for name in call.get("target_modules") or ()]
    return _lora(call["args"], list(dict.fromkeys(targets)))


def _lora(args: Namespace, resolved_targets: list[str] | None) -> HostedLoRA:
    """Builds our LoRA from miles' flags, and refuses settings that we or SGLang cannot honour.

    Later miles expands its own groups and applies --exclude-modules itself, and passes `resolved_targets`.
    """
    options = dict(getattr(args, "lora_bridge", None) or {})  # from the YAML that --custom-config-path names
    check_options(options, "lora_bridge", set_by_host=_FLAGS)
    shared_outer = bool(getattr(args, "experts_shared_outer_loras", False))
    if shared_outer and options.setdefault("experts", "shared_outer") == "per_expert":
        raise UserError("lora_bridge.experts=per_expert conflicts with --experts-shared-outer-loras. Drop one.")
    for factor, known in (("A", ("xavier", "kaiming")), ("B", ("zero",))):
        if (method := getattr(args, f"lora_{factor}_init_method", known[0])) not in known:
            raise UserError(f"lora_{factor}_init_method={method} is not supported by lora_bridge. Use {known[-1]}.")

    names = _listed(resolved_targets or args.target_modules)
    targets = ["all-linear" if name in ("all", "all_linear") else name for name in names]
    is_served = not getattr(args, "lora_train_only", False)
    # miles starts SGLang with the last part of each target as a module's name.
    leaves = {name.rpartition(".")[2] for name in targets}
    if is_served and (unnamed := [leaf for leaf in leaves if leaf in _GROUPS or "*" in leaf]):
        raise UserError(f"miles cannot pass the target {unnamed[0]!r} on to SGLang. Name projections, such as q_proj.")
    has_gate_and_up = bool(leaves & {"gate_proj", "gate_up_proj", "linear_fc1", "linear_fc1_gate"})
    export_target = ExportTarget(
        "sglang",
        args.lora_rank,
        args.lora_alpha,
        shared_outer=shared_outer,
        wants_triples=True,
        # As miles itself loads it.
        served_config=AutoConfig.from_pretrained(args.hf_checkpoint, trust_remote_code=True) if is_served else None,
        takes_experts="all-linear" in leaves or (has_gate_and_up and bool(leaves & {"down_proj", "linear_fc2"})),
    )
    return HostedLoRA(
        target_modules=targets,
        exclude_modules=[] if resolved_targets else _listed(getattr(args, "exclude_modules", None)),
        dim=args.lora_rank,
        alpha=args.lora_alpha,
        dropout=args.lora_dropout,
        export_target=export_target,
        **options,
    )


def _listed(names: str | list[str] | None) -> list[str]:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) and names else list(names or ())


def _load_base(original: Callable[..., Any], call: dict[str, Any]) -> Any:
    """Loads a Megatron checkpoint without looking for adapters in it.

    miles keeps adapters in files of their own, so a Megatron checkpoint on disk always holds the base alone.
    """
    # After a fault, a peer sends its whole state in memory. A run that has only just started has an empty manager.
    manager = (call["checkpointing_context"] or {}).get("local_checkpoint_manager")
    if manager is not None and manager.find_latest() >= 0:
        return original(**call)
    with base_only(call["ddp_model"]):
        return original(**call)


def _save(original: Callable[..., Any], call: dict[str, Any]) -> Any:
    """Saves miles' checkpoint, and adds the optimizer's state and each projection's rank and scale.

    miles saves only a distributed optimizer's `state_dict`, which has neither the moments nor the fp32 weights.
    """
    saved = original(**call)
    dist.barrier()  # In later miles one rank moves the finished folder into place.
    if _is_distributed(call["optimizer"]):
        call["optimizer"].save_parameter_state(str(_optimizer_file(call["save_dir"])))
    plans = _plans(call["model"])
    if dist.get_rank() == 0:
        Path(call["save_dir"], _PLANS_FILE).write_text(json.dumps(plans))
    dist.barrier()
    return saved


@torch.no_grad()
def _load(original: Callable[..., Any], call: dict[str, Any]) -> tuple[Any, ...]:
    """Loads `--lora-adapter-path`: as a resumed checkpoint if it fits this run, and otherwise as weights alone.

    miles by itself would ignore a folder that it did not write, and train a new adapter. It would also leave the
    optimizer's fp32 copy of the weights as it was, so that the next step would undo the load.

    The result is (loaded, iteration). Where miles passes `load_optimizer`, a third item says whether that was restored.
    """
    model, folder, optimizer = call["model"], call["adapter_path"], call["optimizer"]
    if not is_adapted(model):  # a critic
        return original(**call)
    if all(gather_objects(_holds_this_ranks_factors(Path(folder), model))):
        result = original(**call)
    else:
        _load_weights(model, folder)
        result = (True, None, False) if "load_optimizer" in call else (True, None)
        _logger.warning("%s has another layout or other settings: its adapter is loaded, with a new optimizer.", folder)
    if optimizer is not None:
        optimizer.reload_model_params()
    resumes_optimizer = result[2] if "load_optimizer" in call else result[1] is not None
    if resumes_optimizer and _is_distributed(optimizer):
        if not any(gather_objects(_optimizer_file(folder).exists())):
            raise UserError(
                f"{folder} has no {_optimizer_file(folder).name}, so its optimizer cannot resume. To start from the "
                "adapter alone, copy adapter_model.bin and adapter_config.json to a folder and name that."
            )
        optimizer.load_parameter_state(str(_optimizer_file(folder)))
    return result


def _load_weights(model: list[Any], folder: str) -> None:
    """Loads an adapter folder's update into the model, without any zero padding.

    miles saves what it sends to SGLang, where zeros pad the rank and fill out the fused layers.
    """
    sites = adapted.find_sites(model)
    plans = adapted.plans_of(model)
    weights = {}
    for name, factors in read_adapter(folder, sites.projections).items():
        rank = plans[name].rank if name in plans else 0
        if factors.plan.rank <= rank or factors.b[..., rank:].any():
            weights[name] = factors
        elif rank:
            plan = replace(factors.plan, rank=rank)
            weights[name] = replace(factors, plan=plan, a=factors.a[..., :rank, :], b=factors.b[..., :rank])
    adapted.set_weights(model, sites, weights)


def _holds_this_ranks_factors(folder: Path, model: list[Any]) -> bool:
    """Says whether `folder` is a miles checkpoint that this rank can resume from as it is.

    A PEFT folder is not, nor a checkpoint of Bridge's own LoRA, nor one with other shapes, targets or scales.
    """
    plans = _plans(model)
    record = folder / _PLANS_FILE
    if record.is_file() and json.loads(record.read_text()) != plans:
        return False
    shard = folder / f"adapter_megatron_rank{dist.get_rank()}.pt"
    if not shard.is_file() or (folder / f"adapter_megatron_rank{dist.get_world_size()}.pt").exists():
        return False
    stored = {name: tensor.shape for name, tensor in torch.load(shard, map_location="cpu", weights_only=True).items()}
    ours = [(name, p.shape) for chunk in model for name, p in chunk.named_parameters() if ".adapter." in name]
    # miles stores by name, so the chunks of a virtual pipeline overwrite each other.
    return len(ours) == len(stored) and dict(ours) == stored


def _plans(model: list[Any]) -> dict[str, list[float]]:
    """Returns each adapted projection's rank and scale, which the shapes in miles' checkpoint do not show."""
    return {name: [plan.rank, plan.scale] for name, plan in adapted.plans_of(model).items()}


def _is_distributed(optimizer: Any) -> bool:
    return any(hasattr(part, "get_parameter_state_dp_zero") for part in getattr(optimizer, "chained_optimizers", ()))


def _optimizer_file(folder: str) -> Path:
    """Returns the path of this rank's optimizer state. Only the first rank of each data-parallel group has one."""
    return Path(folder, f"lora_bridge_v1_optimizer_rank{dist.get_rank()}.pt")
