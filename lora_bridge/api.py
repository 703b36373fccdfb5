"""The public functions on a user's own model: a transformers model, or a Megatron model or its list of chunks."""

from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from lora_bridge.adapters.adapter import disabled
from lora_bridge.distributed import on_first_rank
from lora_bridge.errors import UserError
from lora_bridge.formats.peft import write_peft
from lora_bridge.formats.peft_config import plan_from_config
from lora_bridge.formats.reading import read_adapter
from lora_bridge.models import adapted
from lora_bridge.models.adapted import Model
from lora_bridge.models.sites import AdapterInit, attach_adapters
from lora_bridge.spec import LoraSpec, is_moe

if TYPE_CHECKING:
    from peft import LoraConfig

_Model = TypeVar("_Model", bound=Model)


def inject(model: _Model, spec: "LoraSpec | LoraConfig") -> _Model:
    """Adds adapters in place, freezes the base, and returns `model`. Call it before wrapping the model in DDP."""
    sites = adapted.find_sites(model)
    if isinstance(spec, LoraSpec):
        init = AdapterInit.from_spec(spec, sites.projections)
    elif hasattr(spec, "peft_type"):
        init = AdapterInit.from_plans(plan_from_config(spec.to_dict(), sites.projections))
    else:
        raise UserError(f"inject takes a LoraSpec or a peft.LoraConfig, not a {type(spec).__name__}.")
    attach_adapters(sites, init)
    return model


def adapters_disabled(model: Model) -> AbstractContextManager[None]:
    """Returns a context in which the model computes what its base does. Such contexts can be nested."""
    return disabled(adapted.adapters_of(model))


def save_adapter(model: Model, path: str | PathLike[str], *, base_model: str | None = None) -> None:
    """Writes the adapter as a folder that PEFT loads. `base_model` is recorded in it, by default the model's own name.

    On a Megatron model every rank must call it, and rank 0 writes. On a transformers model any rank that calls it
    writes its own copy, and no other has to.
    """
    weights = adapted.get_weights(model)
    base_model = base_model or getattr(model, "name_or_path", None) or None
    moe_model = is_moe(adapted.find_sites(model).projections)

    def write() -> None:
        write_peft(weights, Path(path).expanduser(), base_model, moe_model=moe_model)

    if adapted.is_megatron(model):
        on_first_rank(write)
    else:
        write()


def load_adapter(model: _Model, path: str | PathLike[str]) -> _Model:
    """Loads an adapter from a folder or the Hub, injecting first if the model has none.

    If it does not fit, the model is left as it was.
    """
    sites = adapted.find_sites(model)
    adapted.set_weights(model, sites, read_adapter(path, sites.projections))
    return model
