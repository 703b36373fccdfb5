"""The public functions on a user's own model: a transformers model, or a Megatron model or its list of chunks."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from lora_bridge.adapters.adapter import disabled
from lora_bridge.adapters.transfer import copy_into, is_dtensor, whole_value
from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.distributed import World, on_first_rank, require_every_rank
from lora_bridge.errors import UserError
from lora_bridge.formats.files import UNFROZEN_FILE, adapter_folder
from lora_bridge.formats.keys import summarise_keys
from lora_bridge.formats.parameter_files import read_unfrozen, write_for_resuming, write_unfrozen
from lora_bridge.formats.peft import write_peft
from lora_bridge.formats.peft_config import plan_from_config
from lora_bridge.formats.reading import read_adapter
from lora_bridge.formats.staging import taking_turns
from lora_bridge.formats.whole_model import decode_stray_factors, stray_factors
from lora_bridge.models import adapted
from lora_bridge.models.adapted import Model
from lora_bridge.models.huggingface import trainers, wrappers
from lora_bridge.models.sites import AdapterInit, attach_adapters
from lora_bridge.spec import FactorPlan, LoraSpec, Projection, is_moe

if TYPE_CHECKING:
    from peft import LoraConfig

_Model = TypeVar("_Model", bound=Model)
_Module = TypeVar("_Module", bound=nn.Module)


def inject(model: _Model, spec: "LoraSpec | LoraConfig") -> _Model:
    """Adds adapters in place, freezes the base, and returns `model`. Call it before wrapping the model in DDP or FSDP.

    From then on, a transformers model's `save_pretrained` writes the adapter alone, as a PEFT model's does.
    """
    _refuse_ddp(model)
    sites = adapted.find_sites(model)
    attach_adapters(sites, _init_from(spec, sites.projections))
    _ready_for_trainers(model)
    return model


def adapters_disabled(model: Model) -> AbstractContextManager[None]:
    """Returns a context in which the model computes what its base does. Such contexts can be nested."""
    return disabled(adapted.adapters_of(model))


def reference_model(model: _Module) -> _Module:
    """Returns a frozen copy of an injected transformers model as it is now, which shares the base's weights.

    Pass it to a trainer that would otherwise load a second model, as `DPOTrainer` does for `ref_model`.
    """
    if adapted.is_megatron(model) or not adapted.adapters_of(model) or any(map(is_dtensor, model.parameters())):
        raise UserError("reference_model takes a transformers model, after inject or load_adapter and before FSDP.")
    return trainers.frozen_copy(wrappers.unwrapped(model))  # type: ignore[return-value]


def save_adapter(model: Model, path: str | PathLike[str], *, base_model: str | None = None) -> None:
    """Writes the adapter as a folder that PEFT loads. `base_model` is recorded in it, by default the model's own name.

    On a Megatron model and under FSDP2, every rank must call it, and rank 0 writes. Otherwise any rank that calls it
    writes, and no other has to.
    """
    folder = Path(path).expanduser()
    if not adapted.is_megatron(model):
        _require_ranks_that_share(trainers.trained_parameters(_transformers_model(model)).values())
    weights = adapted.get_weights(model)
    moe_model = is_moe(adapted.find_sites(model).projections)
    if adapted.is_megatron(model):
        on_first_rank(lambda: write_peft(weights, folder, base_model, moe_model=moe_model))
        if unfrozen := [name for chunk in adapted.chunks_of(model) for name in trainers.unfrozen_parameters(chunk)]:
            warnings.warn(f"{summarise_keys(unfrozen)}: trainable, but no part of the saved adapter.", stacklevel=2)
        return
    module = _transformers_model(model)
    values = {name: whole_value(value).cpu() for name, value in trainers.unfrozen_parameters(module).items()}

    def write() -> None:
        _write(module, weights, values, folder, base_model, moe_model=moe_model)

    if any(map(is_dtensor, trainers.trained_parameters(module).values())):
        on_first_rank(write)
    else:
        write()


def load_adapter(model: _Model, path: str | PathLike[str], *, spec: "LoraSpec | LoraConfig | None" = None) -> _Model:
    """Loads an adapter from a folder or the Hub, injecting first if the model has none. Every rank must call it.

    If it does not fit, the model is left as it was. `spec` is only for a folder in which a whole injected model was
    saved, which does not record its scale: it is what `inject` was given.
    """
    sites = adapted.find_sites(model)
    plans = adapted.plans_of(model)
    if not plans:
        _refuse_ddp(model)
    if factors := stray_factors(path):
        trained_plans = plans if spec is None else _init_from(spec, sites.projections).plans
        weights = _from_whole_model(factors, sites.projections, trained_plans)
    elif spec is not None:
        raise UserError(f"spec is only for a whole injected model's folder, and {path} is none. Leave it out.")
    else:
        path = adapter_folder(path)
        weights = read_adapter(path, sites.projections)
    parameters: dict[str, nn.Parameter] = {}
    if not adapted.is_megatron(model):
        wrappers.reshard(_transformers_model(model))
        parameters = wrappers.plain_parameters(_transformers_model(model))
    unfrozen = read_unfrozen(Path(path).expanduser(), {name: value.shape for name, value in parameters.items()})
    adapted.set_weights(model, sites, weights)
    for name, value in unfrozen.items():
        copy_into(parameters[name], value)
    if not plans:
        _ready_for_trainers(model)
    return model


def _init_from(spec: "LoraSpec | LoraConfig", projections: Sequence[Projection]) -> AdapterInit:
    if isinstance(spec, LoraSpec):
        return AdapterInit.from_spec(spec, projections)
    if hasattr(spec, "peft_type"):
        return AdapterInit.from_plans(plan_from_config(spec.to_dict(), projections))
    raise UserError(f"inject takes a LoraSpec or a peft.LoraConfig, not a {type(spec).__name__}.")


def _transformers_model(model: Model) -> nn.Module:
    (module,) = adapted.chunks_of(model)
    return wrappers.unwrapped(module)


def _refuse_ddp(model: Model) -> None:
    if any(map(wrappers.has_ddp, adapted.chunks_of(model))):
        raise UserError("DDP would not sum the gradients of adapters added now. Add them first, then wrap the model.")


def _require_ranks_that_share(tensors: Iterable[Tensor]) -> None:
    if any(map(is_dtensor, tensors)):
        require_every_rank("Under FSDP2 each holds a part of the adapter, so save it from every rank. Only one writes.")


def _ready_for_trainers(model: Model) -> None:
    if not adapted.is_megatron(model):
        trainers.ready_for_trainers(_transformers_model(model), _save_pretrained)


def _save_pretrained(
    model: nn.Module,
    save_directory: str | PathLike[str],
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = None,
    push_to_hub: bool = False,
    **_for_whole_models: Any,
) -> None:
    """Is an injected model's `save_pretrained`. Under FSDP, Trainer calls it on one rank, with gathered tensors."""
    if push_to_hub:
        raise UserError("save_pretrained does not push an adapter. Save it, and then run `hf upload REPO FOLDER`.")
    values = trainers.gathered_values(model, state_dict) if state_dict else trainers.trained_parameters(model)
    _require_ranks_that_share(values.values())
    values = {name: whole_value(value).cpu() for name, value in values.items()}
    if not is_main_process:
        return
    folder = Path(save_directory).expanduser()
    unfrozen = {name: values[name] for name in trainers.unfrozen_parameters(model)}
    moe_model = is_moe(adapted.find_sites(model).projections)
    _write(model, trainers.weights_from(model, values), unfrozen, folder, None, moe_model=moe_model)
    write_for_resuming(folder, values)


def _write(
    model: nn.Module,
    weights: AdapterWeights,
    unfrozen: Mapping[str, Tensor],
    folder: Path,
    base_model: str | None,
    *,
    moe_model: bool,
) -> None:
    """Writes a transformers model's adapter, and beside it the base's parameters that the user has unfrozen."""
    with taking_turns(folder) if World.current().size > 1 else nullcontext():
        write_peft(weights, folder, base_model or getattr(model, "name_or_path", None) or None, moe_model=moe_model)
        write_unfrozen(folder, unfrozen)
    if unfrozen:
        warnings.warn(
            f"{summarise_keys(list(unfrozen))}: trainable, but no part of the adapter. They are saved in "
            f"{UNFROZEN_FILE}, which only load_adapter reads. The targets 'embeddings' and 'head' reach PEFT too.",
            stacklevel=3,
        )


def _from_whole_model(
    factors: dict[str, Tensor], projections: Sequence[Projection], plans: Mapping[str, FactorPlan]
) -> AdapterWeights:
    """Returns the adapter in a whole model's checkpoint, with the scales of the `plans` that it was trained by."""
    advice = "Pass spec=, with the LoraSpec or LoraConfig that inject was given."
    if not plans:
        raise UserError(f"This folder holds a whole injected model, and does not record its adapter's scale. {advice}")

    def scale_of(projection: Projection, rank: int) -> float:
        plan = plans.get(projection.name)
        if plan is None or plan.rank != rank:
            raise UserError(f"The folder has rank {rank} at {projection.name}, unlike these settings. {advice}")
        return plan.scale

    return decode_stray_factors(factors, projections, scale_of)
